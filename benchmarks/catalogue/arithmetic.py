"""The operators that work element by element."""

import math
from collections.abc import Callable
from typing import Any

import numpy as np
from tvm import relax, tirx
from tvm.relax import op

from benchmarks.catalogue.rows import Accuracy, Edges, Input, Row, integers, normal

EXACT, EACH, OVERALL = Accuracy
_SHAPE = ("n", 64)
_FLOATS = Input(_SHAPE, normal(0, 3))
_BOOLS = integers(_SHAPE, 0, 2, "bool")
Function = Callable[..., Any]


def _floats(function: Function, twin: Function, count: int, accuracy: Accuracy = EXACT) -> Row:
    return Row(function, twin, [_FLOATS] * count, accuracy, Edges.PAIRS)


def _like(value: float, x: relax.Var) -> tirx.Expr:
    return tirx.const(value, str(x.ty.dtype))


def _sigmoid(x: np.ndarray) -> np.ndarray:
    return 1 / (1 + np.exp(-x))


def _softplus(x: np.ndarray, beta: float = 1, threshold: float = 20) -> np.ndarray:
    return np.where(x * beta > threshold, x, np.logaddexp(0, x * beta) / beta)


def _gelu_tanh(x: np.ndarray) -> np.ndarray:
    return x * (1 + np.tanh(math.sqrt(2 / math.pi) * (x + 0.044715 * x**3))) / 2


def _selu(x: np.ndarray) -> np.ndarray:
    return 1.0507009873554805 * np.where(x > 0, x, 1.6732632423543772 * np.expm1(x))


_erf = np.vectorize(math.erf, otypes=[float])

ROWS: dict[str, Row] = {}
for _name in ("abs", "ceil", "floor", "round", "trunc", "negative", "sign", "square", "sqrt",
              "isfinite", "isinf", "isnan"):  # fmt: skip
    ROWS[_name] = _floats(getattr(op, _name), getattr(np, _name), 1)
for _name in ("cos", "cosh", "sin", "sinh", "tan", "tanh", "exp", "log"):
    ROWS[_name] = _floats(getattr(op, _name), getattr(np, _name), 1, EACH)
for _name in ("cos", "cosh", "sin", "sinh", "tan", "tanh"):
    ROWS[f"a{_name}"] = _floats(getattr(op, f"a{_name}"), getattr(np, f"arc{_name}"), 1, EACH)
for _name in ("add", "subtract", "multiply", "divide", "maximum", "minimum", "equal", "not_equal",
              "less", "less_equal", "greater", "greater_equal"):  # fmt: skip
    ROWS[_name] = _floats(getattr(op, _name), getattr(np, _name), 2)
for _name in ("logical_and", "logical_or", "logical_xor"):
    ROWS[_name] = Row(getattr(op, _name), getattr(np, _name), [_BOOLS] * 2)
for _name in ("bitwise_and", "bitwise_or", "bitwise_xor", "left_shift", "right_shift"):
    _inputs = [integers(_SHAPE, -(2**31), 2**31, "int32"), integers(_SHAPE, 0, 40, "int32")]
    ROWS[_name] = Row(getattr(op, _name), getattr(np, _name), _inputs)


def _with_constants(name: str, twin: Function, values: list[float], dtype: str | None) -> Row:
    """The operator with each scalar constant on either side, which TVM would fold."""

    def function(x: relax.Var) -> relax.Expr:
        apply, constants = getattr(op, name), [relax.const(c, x.ty.dtype) for c in values]
        return relax.Tuple([apply(*pair) for c in constants for pair in ((x, c), (c, x))])

    def both_sides(x: np.ndarray) -> list[np.ndarray]:
        return [twin(*pair) for c in np.array(values, x.dtype) for pair in ((x, c), (c, x))]

    if dtype is None:
        return _floats(function, both_sides, 1)
    return Row(function, both_sides, [integers(_SHAPE, -9, 9, dtype)])


for _name in ("add", "subtract", "multiply", "divide", "less_equal", "not_equal"):
    _values = [0.0, -math.inf, math.nan]
    ROWS[f"{_name}_constant"] = _with_constants(_name, getattr(np, _name), _values, None)
for _name, _twin in ("floor_divide", np.floor_divide), ("floor_mod", np.mod), ("mod", np.fmod):
    ROWS[f"{_name}_constant"] = _with_constants(_name, _twin, [0, -1], "int32")
ROWS["left_shift_constant"] = _with_constants("left_shift", np.left_shift, [0, 40], "int32")


def _quantised(x: np.ndarray, scale: np.ndarray, zero: np.ndarray) -> np.ndarray:
    return np.nan_to_num(np.clip(np.round(x / scale) + zero, -128, 127))


_POWERS_OF_TWO = Input((64,), lambda rng, shape: 2.0 ** rng.integers(-6, 0, shape))
_ZERO_POINTS = integers((64,), -9, 9, "int8")

ROWS |= {
    "erf": _floats(op.erf, _erf, 1, EACH),
    "rsqrt": _floats(op.rsqrt, lambda x: 1 / np.sqrt(x), 1, EACH),
    "sigmoid": _floats(op.sigmoid, _sigmoid, 1, EACH),
    "atan2": _floats(op.atan2, np.arctan2, 2, EACH),
    "power": _floats(op.power, np.power, 2, EACH),
    "mod": _floats(op.mod, np.fmod, 2),
    "floor_mod": _floats(op.floor_mod, np.mod, 2),
    "floor_divide": _floats(op.floor_divide, np.floor_divide, 2, EACH),
    "log_add_exp": Row(op.log_add_exp, np.logaddexp, [Input(_SHAPE, normal(0, 99))] * 2, OVERALL),
    "log_add_exp_of_equals": _floats(
        lambda x: op.log_add_exp(x, x), lambda x: np.logaddexp(x, x), 1, OVERALL
    ),
    "logical_not": Row(op.logical_not, np.logical_not, [_BOOLS]),
    "bitwise_not": Row(op.bitwise_not, np.invert, [integers(_SHAPE, 0, 256, "uint8")]),
    "where": Row(op.where, np.where, [_BOOLS, _FLOATS, (64,)]),
    "clip": _floats(lambda x: op.clip(x, -1, 6), lambda x: np.clip(x, -1, 6), 1),
    "clip_above": _floats(lambda x: op.clip(x, -math.inf, 6), lambda x: np.minimum(x, 6), 1),
    "clip_integers": Row(
        lambda x: op.clip(x, 0, math.inf), lambda x: x.clip(0), [integers(_SHAPE, -9, 9, "int32")]
    ),
    "clip_far": _floats(lambda x: op.clip(x, -1e9, 1e9), lambda x: np.clip(x, -1e9, 1e9), 1),
    "clip_by_a_size": Row(
        lambda x: op.clip(x, 0, x.ty.shape[0] * 40),
        lambda x: x.astype(int).clip(0, len(x) * 40),
        [integers(_SHAPE, -128, 128, "int8")],
    ),
    "with_numbers": _floats(
        lambda x: relax.Tuple([op.floor_mod(x, _like(2, x)), op.multiply(_like(0, x), x)]),
        lambda x: [x % 2, 0 * x],
        1,
    ),
    "clip_crossed": _floats(lambda x: op.clip(x, 2, 1), lambda x: np.clip(x, 2, 1), 1),
    "astype_half": _floats(lambda x: op.astype(x, "float16"), lambda x: x, 1),
    "astype_bool": _floats(lambda x: op.astype(x, "bool"), lambda x: x != 0, 1),
    "astype_int8": _floats(
        lambda x: op.astype(x, "int8"), lambda x: np.nan_to_num(np.trunc(x).clip(-128, 127)), 1
    ),
    "astype_constant": _floats(
        lambda x: op.astype(relax.const(math.inf, x.ty.dtype), "int32"), lambda _: 2**31 - 1, 1
    ),
    "relu": _floats(op.nn.relu, lambda x: np.maximum(x, 0), 1),
    "leakyrelu": _floats(op.nn.leakyrelu, lambda x: np.where(x > 0, x, x * 0.01), 1, EACH),
    "leakyrelu_flat": _floats(
        lambda x: op.nn.leakyrelu(x, 0.0), lambda x: np.where(x > 0, x, x * 0), 1
    ),
    "prelu": Row(
        op.nn.prelu, lambda x, a: np.where(x > 0, x, x * a), [_FLOATS, (64,)], refused="bfloat16"
    ),
    "selu": _floats(op.nn.selu, _selu, 1, EACH),
    "silu": _floats(op.nn.silu, lambda x: x * _sigmoid(x), 1, EACH),
    "softplus": _floats(op.nn.softplus, _softplus, 1, EACH),
    "softplus_steep": _floats(
        lambda x: op.nn.softplus(x, 4.0, 1000.0), lambda x: _softplus(x, 4, 1000), 1, EACH
    ),
    # 1 + erf cancels far below 0, in PyTorch too.
    "gelu": Row(op.nn.gelu, lambda x: x * (1 + _erf(x / math.sqrt(2))) / 2, [_FLOATS], OVERALL),
    "gelu_tanh": Row(op.nn.gelu_tanh, _gelu_tanh, [_FLOATS], OVERALL),
    "dropout": _floats(op.nn.dropout, lambda x: [x, np.ones_like(x)], 1),
    "quantize": Row(
        lambda x, scale, zero: op.quantize(op.astype(x, "float32"), scale, zero),
        _quantised,
        [
            Input(_SHAPE, lambda rng, shape: rng.integers(-99, 99, shape) / 16),
            Input((64,), _POWERS_OF_TWO.fill, "float32"),
            _ZERO_POINTS,
        ],
    ),
    "dequantize": Row(
        op.dequantize,
        lambda q, scale, zero: (q.astype(float) - zero) * scale,
        [integers(_SHAPE, -128, 128, "int8"), Input((64,), normal(), "float32"), _ZERO_POINTS],
    ),
    "dequantize_half": Row(
        lambda *args: op.dequantize(*args, out_dtype="float16"),
        lambda q, scale, zero: (q.astype(float) - zero) * scale,
        [integers(_SHAPE, -128, 128, "int8"), Input((64,), normal(), "float16"), _ZERO_POINTS],
    ),
}
