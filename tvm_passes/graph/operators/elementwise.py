"""Operators that work element by element."""

import math
from collections.abc import Collection

from tvm import relax, te, tirx
from tvm.ir import prim

from tvm_passes import intrinsics, ir
from tvm_passes.analysis import constants
from tvm_passes.analysis.constants import FORMATS, HALVES
from tvm_passes.graph.operators.adapting import (
    Adapted,
    Builder,
    Compute,
    Definition,
    Legaliser,
    by_element,
    in_float32,
    scalar_value,
    type_of,
)
from tvm_passes.ir import Expr


def _formula(name: str, formula: Compute, dtypes: Collection[str] = FORMATS) -> Definition:
    """The kernel `name`, for operands of these types."""

    def definition(builder: Builder, call: Expr, stock: Legaliser) -> Expr:
        if type_of(call.args[0]) not in dtypes:
            return stock(builder, call)
        return by_element(builder, name, formula, list(call.args), call.ty.shape, type_of(call))

    return definition


def _number(value: float, like: Expr) -> Expr:
    return prim.FloatImm(ir.dtype_of(like), value)


def _sign(x: Expr) -> Expr:
    unsigned = prim.Select(tirx.isnan(x), x, _number(0, x))
    return prim.Select(x > 0, _number(1, x), prim.Select(x < 0, _number(-1, x), unsigned))


def _gelu(x: Expr) -> Expr:
    half = _number(0.5, x)
    return x * (half + tirx.erf(x * _number(math.sqrt(0.5), x)) * half)


def _gelu_tanh(x: Expr) -> Expr:
    inner = _number(math.sqrt(2 / math.pi), x) * x * (1 + _number(0.044715, x) * x * x)
    return _number(0.5, x) * x * (1 + tirx.tanh(inner))


def _selu(x: Expr) -> Expr:
    below = tirx.tanh(x * _number(0.5, x)) * (tirx.exp(x) + 1)  # exp(x) - 1, which would cancel
    alpha, scale = _number(1.6732632423543772, x), _number(1.0507009873554805, x)
    return scale * prim.Select(x > 0, x, alpha * below)


def _softplus(builder: Builder, call: Expr, stock: Legaliser) -> Expr:
    def formula(x: Expr) -> Expr:
        beta, threshold = _number(call.attrs.beta, x), _number(call.attrs.threshold, x)
        smooth = prim.Max(x * beta, _number(0, x)) + tirx.log1p(tirx.exp(-tirx.abs(x * beta)))
        return prim.Select(x * beta > threshold, x, smooth / beta)

    return _formula("softplus", formula)(builder, call, stock)


def _log_add_exp(a: Expr, b: Expr) -> Expr:
    gap = prim.Select(prim.EQ(a, b), _number(0, a), tirx.abs(a - b))  # for two infinities
    return prim.Max(a, b) + tirx.log1p(tirx.exp(-gap))


def _leaky_relu(builder: Builder, call: Expr, stock: Legaliser) -> Expr:
    if call.attrs.alpha != 0:
        return in_float32(builder, call, stock)
    x, zero = call.args[0], relax.const(0, type_of(call))  # TVM would fold `x * 0`
    return relax.op.where(relax.op.greater(x, zero), x, relax.op.multiply(x, zero))


def _clip(builder: Builder, call: Expr, stock: Legaliser) -> Expr:
    """TVM's gives the lower limit where the limits cross, and needs each to fit the type."""
    dtype, (x, low, high) = type_of(call), call.args

    def limit(e: Expr) -> Expr:
        value, own = scalar_value(e), ir.dtype_of(e)
        if dtype in FORMATS:
            return e if value is None else prim.FloatImm(dtype, constants.rounded(value, dtype))
        if ir.is_float(dtype) or (value is None and ir.is_float(own)):
            return e
        lowest, highest = ir.range_of(dtype)
        if value is not None:
            return ir.const(int(min(max(value, lowest), highest)), dtype)
        least, most = ir.range_of(own)
        raised = prim.Max(e, ir.const(max(lowest, least), own))
        return prim.Min(raised, ir.const(min(highest, most), own))

    lower, upper = (math.nan if v is None else v for v in map(scalar_value, (low, high)))
    if dtype in FORMATS and lower <= upper:
        sizes = (abs(value) for value in (lower, upper) if math.isfinite(value))
        if max(sizes, default=0) <= FORMATS[dtype].largest:
            return stock(builder, call)

    def clip(x: te.Tensor, low: Expr, high: Expr) -> te.Tensor:
        low, high = ir.cast(dtype, low), ir.cast(dtype, high)
        return te.compute(x.shape, lambda *at: prim.Min(prim.Max(x(*at), low), high))

    return builder.call_te(clip, x, limit(low), limit(high), primfunc_name_hint="tir_clip")


def _astype(builder: Builder, call: Expr, stock: Legaliser) -> Expr:
    """TVM casts a scalar constant with NumPy, which raises where the cast would saturate."""
    value, dtype = scalar_value(call.args[0]), type_of(call)
    if value is None or dtype not in constants.INTEGERS:
        return stock(builder, call)
    return relax.const(constants.convert(value, dtype), dtype)


def _hamming_window(builder: Builder, call: Expr, stock: Legaliser) -> Expr:
    if type_of(call) not in HALVES:
        return stock(builder, call)
    return relax.op.astype(relax.op.hamming_window(*call.args, "float32"), type_of(call))


def _full(builder: Builder, call: Expr, stock: Legaliser) -> Expr:
    """For an infinity or a NaN, TVM needs the type as text, and is not given it so."""

    def change(compute: Compute) -> Compute:
        return lambda shape, dtype, value: compute(shape, str(dtype), value)

    return stock(Adapted(builder, change), call)


class _WithTensors:
    """A builder that passes a call's constants as tensors, where TVM would pass scalars."""

    def __init__(self, builder: Builder, call: Expr) -> None:
        self._builder, self._call = builder, call

    def call_te(self, compute: Compute, *_scalars: Expr) -> Expr:
        def tensor(x: Expr) -> Expr:
            is_number = type(x) in (prim.IntImm, prim.FloatImm)
            return relax.const(x.value, type_of(x)) if is_number else x

        return self._builder.call_te(compute, *map(tensor, self._call.args))


def _arithmetic(builder: Builder, call: Expr, stock: Legaliser) -> Expr:
    """TVM folds `x * 0` to 0 and raises on `x / 0`, unless the 0 stays a tensor."""
    has_zero = 0 in map(scalar_value, call.args)
    return stock(_WithTensors(builder, call) if has_zero else builder, call)


def _shift(builder: Builder, call: Expr, stock: Legaliser) -> Expr:
    """TVM raises on a constant count that moves every bit out."""
    is_inside = 0 <= (scalar_value(call.args[1]) or 0) < 8 * ir.bytes_of(type_of(call))
    return stock(builder if is_inside else _WithTensors(builder, call), call)


def _floored(name: str, operation: intrinsics.Intrinsic) -> Definition:
    """For floats, TVM's own `a - floor(a / b) * b` gives 64 for 1e9 % 7."""

    def definition(builder: Builder, call: Expr, stock: Legaliser) -> Expr:
        chosen = _formula(name, operation) if ir.is_float(type_of(call)) else _arithmetic
        return chosen(builder, call, stock)

    return definition


def _only_bfloat16(builder: Builder, call: Expr, stock: Legaliser) -> Expr:
    """For the operators that TVM refuses to write in bfloat16."""
    is_refused = type_of(call.args[0]) == "bfloat16"
    return in_float32(builder, call, stock) if is_refused else stock(builder, call)


DEFINITIONS: dict[str, Definition] = {
    **dict.fromkeys(["add", "subtract", "multiply", "divide", "mod"], _arithmetic),
    **dict.fromkeys(["left_shift", "right_shift"], _shift),
    **dict.fromkeys(["power", "isnan", "isinf", "isfinite"], _only_bfloat16),
    "floor_mod": _floored("floor_mod", intrinsics.floor_mod),
    "floor_divide": _floored("floor_divide", intrinsics.floor_divide),
    "log_add_exp": _formula("log_add_exp", _log_add_exp),
    "sign": _formula("tir_sign", _sign),
    "sigmoid": _formula("tir_sigmoid", tirx.sigmoid, HALVES),
    "clip": _clip,
    **dict.fromkeys(["full", "full_like"], _full),
    "hamming_window": _hamming_window,
    "astype": _astype,
    "nn.gelu": _formula("gelu", _gelu, HALVES),
    "nn.gelu_tanh": _formula("gelu_tanh", _gelu_tanh, HALVES),
    "nn.silu": _formula("silu", lambda x: x * tirx.sigmoid(x), HALVES),
    "nn.selu": _formula("selu", _selu),
    "nn.softplus": _softplus,
    "nn.leakyrelu": _leaky_relu,
}
