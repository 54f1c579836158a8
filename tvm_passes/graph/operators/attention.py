"""Attention, as two products with a softmax between them.

TVM's own definition counts a masked score as 0 in the row's maximum, takes the keys to have as many
heads as the queries, and keeps 16-bit scores and sums.
"""

import math

from tvm import te, tirx
from tvm.ir import prim
from tvm.relax import op

from tvm_passes import ir
from tvm_passes.graph.operators.adapting import (
    Builder,
    Definition,
    Legaliser,
    broadcast_cell,
    converted,
    type_of,
)
from tvm_passes.ir import Expr

_MASKS = (None, "TopLeft", "BottomRight")


def _by_head(x: te.Tensor, heads: Expr, dtype: str) -> te.Tensor:
    """From (batch, length, head, width) to (batch, head, length, width), with `heads` heads.

    If `x` has fewer, each of them serves a group of neighbours.
    """
    batch, length, own, width = x.shape

    def element(b: Expr, head: Expr, place: Expr, k: Expr) -> Expr:
        return ir.cast(dtype, x(b, place, head // (heads // own), k))

    return te.compute((batch, heads, length, width), element, "by_head")


def _attention(builder: Builder, call: Expr, stock: Legaliser) -> Expr:
    attrs, (q, k, v, *bias) = call.attrs, call.args
    if attrs.window_size is not None or attrs.causal_mask not in _MASKS:
        return stock(builder, call)  # which raises
    _, _, heads, width = q.ty.shape
    wide = "float64" if type_of(q) == "float64" else "float32"

    def scores(products: te.Tensor, width: Expr, *bias: te.Tensor) -> te.Tensor:
        queries, keys = products.shape[2:]
        ahead = (
            tirx.max(keys - queries, queries - keys) if attrs.causal_mask == "BottomRight" else 0
        )
        scale = tirx.rsqrt(width.astype(wide)) if attrs.scale is None else attrs.scale.astype(wide)

        def score(*at: Expr) -> Expr:
            value = products(*at) * scale
            value = value + broadcast_cell(bias[0], at).astype(wide) if bias else value
            if attrs.causal_mask is None:
                return value
            return prim.Select(at[3] <= at[2] + ahead, value, prim.FloatImm(wide, -math.inf))

        return te.compute(products.shape, score, "scores")

    def by_head(x: Expr, dtype: str) -> Expr:
        return builder.emit_te(_by_head, x, heads, dtype, primfunc_name_hint="by_head")

    keys = op.permute_dims(by_head(k, type_of(q)), [0, 1, 3, 2])
    products = builder.emit(op.matmul(op.permute_dims(q, [0, 2, 1, 3]), keys, out_dtype=wide))
    weights = op.nn.softmax(builder.emit_te(scores, products, width, *bias))
    result = builder.emit(op.matmul(weights, by_head(v, wide)))
    return op.permute_dims(converted(result, type_of(call)), [0, 2, 1, 3])


DEFINITIONS: dict[str, Definition] = {"nn.attention": _attention, "nn.attention_bias": _attention}
