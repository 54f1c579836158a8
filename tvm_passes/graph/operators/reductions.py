"""Means, extrema, softmax, pooling and scans."""

import math

import tvm_ffi
from tvm import relax, tirx, topi
from tvm.ir import prim

from tvm_passes import ir
from tvm_passes.analysis.constants import FORMATS, HALVES
from tvm_passes.graph.operators.adapting import (
    Adapted,
    Builder,
    Compute,
    Definition,
    Legaliser,
    between_casts,
    converted,
    in_float32,
    is_for_gpu,
    type_of,
    with_arguments,
)
from tvm_passes.ir import Expr
from tvm_passes.schedules import threads
from tvm_passes.schedules.blocks import product_of


def _from_infinity(builder: Builder, call: Expr, stock: Legaliser) -> Expr:
    """TVM starts an extremum from the last finite number, and pads a pooling window with it."""
    if type_of(call) == "bool":  # for which TVM has no starting value
        in_bytes = with_arguments(call, relax.op.astype(call.args[0], "uint8"))
        return relax.op.astype(in_bytes, "bool")
    if type_of(call) not in FORMATS:
        return stock(builder, call)

    def edit(func: tirx.PrimFunc) -> tirx.PrimFunc:
        return ir.map_nodes(func, prim.FloatImm, lambda c: _infinity(c.value, c))

    return stock(Adapted(builder, edit=edit), call)


def _infinity(sign: float, like: Expr) -> Expr:
    if ir.dtype_of(like) not in FORMATS:
        return like
    return prim.FloatImm(ir.dtype_of(like), math.copysign(math.inf, sign))


def register_reducers() -> None:
    """Lets TVM spread such an extremum over threads. It knows a reduction by its starting value."""
    register = tvm_ffi.get_global_func("s_tir.schedule.RegisterReducer")
    for kind, sign in (prim.Max, -1), (prim.Min, 1):
        parts: dict[str, Compute] = {
            "combine": lambda a, b, kind=kind: [kind(a[0], b[0])],
            "start": lambda x, sign=sign: [_infinity(sign, x[0])],
        }
        # A global function is never freed. Any other would be, after Python itself has ended.
        named = ((f"tvm_passes.{kind.__name__}.{name}", f) for name, f in parts.items())
        register(1, *(tvm_ffi.register_global_func(name, f) for name, f in named))


def _average(builder: Builder, call: Expr, stock: Legaliser) -> Expr:
    """An average of nothing is NaN. TVM raises as it divides by a count that is the constant 0."""
    if ir.is_float(type_of(call)) and any(map(ir.is_zero, call.args[0].ty.shape)):
        return relax.op.full(call.ty.shape, relax.const(math.nan, type_of(call)))
    return in_float32(builder, call, stock)


def _scan(builder: Builder, call: Expr, stock: Legaliser) -> Expr:
    """A 16-bit running total is float32. TVM's CPU kernel writes to an axis that is empty."""
    name, attrs = call.op.name.removeprefix("relax."), call.attrs
    dtype = "float32" if type_of(call) in HALVES else type_of(call)

    def if_not_empty(func: tirx.PrimFunc) -> tirx.PrimFunc:
        has_cells = product_of(func.params[-1].shape) > 0

        def guarded(loop: ir.Stmt) -> ir.Stmt:
            return threads.when(has_cells, loop) if loop.kind == tirx.ForKind.PARALLEL else loop

        return ir.map_nodes(func, tirx.For, guarded)

    arguments = call.args[0], attrs.axis, dtype, bool(attrs.exclusive)
    if not is_for_gpu():
        running = Adapted(builder, edit=if_not_empty).call_te(getattr(topi, name), *arguments)
    elif dtype != type_of(call):
        running = getattr(relax.op, name)(*arguments)
    else:
        return stock(builder, call)
    return converted(builder.normalize(running), type_of(call))


def _sample(builder: Builder, call: Expr, stock: Legaliser) -> Expr:
    """TVM sums the probabilities in their own type, and needs the draws to have that type too."""
    *floats, rows = call.args
    dtype = "float64" if "float64" in map(type_of, floats) else "float32"
    if set(map(type_of, floats)) == {dtype}:
        return stock(builder, call)
    return with_arguments(call, *(converted(x, dtype) for x in floats), rows)


_POOLS = [f"pool{rank}d" for rank in (1, 2, 3)]

# An operator whose result is the sum itself, such as `matmul`, needs no definition of ours. It gets
# a float32 accumulator when it is scheduled.
DEFINITIONS: dict[str, Definition] = {
    **dict.fromkeys(["max", "min", *(f"nn.max_{pool}" for pool in _POOLS)], _from_infinity),
    **dict.fromkeys(["mean", "variance", "std", "nn.cross_entropy_with_logits"], _average),
    **dict.fromkeys([f"nn.avg_{pool}" for pool in _POOLS], in_float32),
    **dict.fromkeys([f"nn.adaptive_avg_{pool}" for pool in _POOLS], in_float32),
    **dict.fromkeys(["nn.softmax", "nn.log_softmax"], in_float32),
    "grad.avg_pool2d_backward": in_float32,
    "grad.max_pool2d_backward": between_casts,
    **dict.fromkeys(["cumsum", "cumprod"], _scan),
    "multinomial_from_uniform": _sample,
}
