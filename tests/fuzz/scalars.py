"""What each operation gives on one lane, in Python's own numbers. Uses neither TVM nor the package.

UNSPECIFIED stands for a value that the contract leaves open. It spreads to whatever uses it.
"""

import functools
import math
import operator
from fractions import Fraction

import ml_dtypes
import numpy as np

UNSPECIFIED = None

SIGNED = ["int8", "int16", "int32", "int64"]
UNSIGNED = ["uint8", "uint16", "uint32", "uint64"]
INTEGERS = SIGNED + UNSIGNED
# Bits of precision, and frexp's exponent for the least and the greatest normal number.
FORMATS = {
    "float16": (11, -13, 16),
    "bfloat16": (8, -125, 128),
    "float32": (24, -125, 128),
    "float64": (53, -1021, 1024),
}
FLOATS = list(FORMATS)
DTYPES = ["bool", *INTEGERS, *FLOATS]
LIMITS = {name: (int(np.iinfo(name).min), int(np.iinfo(name).max)) for name in INTEGERS}


def numpy_type(dtype):
    return np.dtype(ml_dtypes.bfloat16 if dtype == "bfloat16" else dtype)


@functools.cache
def bits(dtype):
    return numpy_type(dtype).itemsize * 8


def wrapped(x, dtype):
    low, high = LIMITS[dtype]
    return (x - low) % (high - low + 1) + low


def rounded(x, dtype):
    """A float, integer or Fraction rounded to nearest even, once."""
    if isinstance(x, float) and (x == 0 or not math.isfinite(x)):
        return float(x)
    precision, least, greatest = FORMATS[dtype]
    sign, x = (-1.0 if x < 0 else 1.0), abs(x)
    if x >= 2**greatest:
        return sign * math.inf
    if isinstance(x, float):
        step = max(math.frexp(x)[1], least) - precision
        digits = round(math.ldexp(x, -step))
    else:
        x = Fraction(x)
        exponent = x.numerator.bit_length() - x.denominator.bit_length()
        step = max(exponent + (x >= Fraction(2) ** exponent), least) - precision
        digits = round(x / Fraction(2) ** step)
    return sign * (math.inf if digits.bit_length() + step > greatest else math.ldexp(digits, step))


def same(a, b):
    """Equal bit for bit, except that any NaN equals any other."""
    if isinstance(a, float) and isinstance(b, float):
        return (a != a and b != b) or (a == b and math.copysign(1, a) == math.copysign(1, b))
    return a == b


class Product(float):
    """A rounded product that remembers the exact one, which a target may fuse into a sum."""

    exact: Fraction


def _multiply(a, b, dtype):
    if a == 0 or b == 0 or not (math.isfinite(a) and math.isfinite(b)):
        return a * b
    product = Product(rounded(a * b, dtype))
    product.exact = Fraction(a) * Fraction(b)
    return product


def _sum(combine, a, b, dtype):
    result = rounded(combine(a, b), dtype)
    for x, y, order in ((a, b, 1), (b, a, -1)):
        if isinstance(x, Product):
            other = Fraction(y) if math.isfinite(y) else y
            exact = x.exact if math.isfinite(y) else 1.0
            if not same(rounded(combine(*(exact, other)[::order]), dtype), result):
                return UNSPECIFIED
    return result


def _divide(a, b, dtype):
    with np.errstate(all="ignore"):
        quotient = rounded(float(np.float64(a) / np.float64(b)), dtype)
    # Division by a power of two may become a product, which may then be fused.
    exact_reciprocal = abs(math.frexp(b)[0]) == 0.5 and math.isfinite(1 / b)
    return _multiply(a, 1 / b, dtype) if exact_reciprocal else quotient


def _extreme(pick, a, b):
    if a != a or b != b:
        return math.nan
    return UNSPECIFIED if a == b and not same(a, b) else pick(a, b)


FLOAT_OPERATIONS = {
    "Add": lambda a, b, dtype: _sum(operator.add, a, b, dtype),
    "Sub": lambda a, b, dtype: _sum(operator.sub, a, b, dtype),
    "Mul": _multiply,
    "Div": _divide,
    "Min": lambda a, b, _: _extreme(min, a, b),
    "Max": lambda a, b, _: _extreme(max, a, b),
}


def _truncated(a, b):
    return abs(a) // abs(b) * (1 if (a < 0) == (b < 0) else -1)


DIVISIONS = {
    "FloorDiv": operator.floordiv,
    "FloorMod": operator.mod,
    "Div": _truncated,
    "Mod": lambda a, b: a - _truncated(a, b) * b,
}
SHIFTS = {"LShift": operator.lshift, "RShift": operator.rshift}
INTEGER_OPERATIONS = (
    DIVISIONS
    | SHIFTS
    | {
        "Add": operator.add,
        "Sub": operator.sub,
        "Mul": operator.mul,
        "Min": min,
        "Max": max,
        "BitwiseAnd": operator.and_,
        "BitwiseOr": operator.or_,
        "BitwiseXor": operator.xor,
    }
)
COMPARISONS = {
    name: getattr(operator, name.lower()) for name in ["EQ", "NE", "LT", "LE", "GT", "GE"]
}


def on_data(name, a, b, dtype):
    """An integer operation as NumPy does it."""
    if name in DIVISIONS and b == 0:
        return 0
    if name in SHIFTS and not 0 <= b < bits(dtype):
        b = bits(dtype)
    return wrapped(INTEGER_OPERATIONS[name](a, b), dtype)


def on_indices(name, a, b, dtype):
    """An integer operation that has a value only where mathematics and the type agree."""
    low, high = LIMITS[dtype]
    if name in DIVISIONS and (b == 0 or (a, b) == (low, -1)):
        return UNSPECIFIED
    if name in SHIFTS and not 0 <= b < bits(dtype):
        return UNSPECIFIED
    result = INTEGER_OPERATIONS[name](a, b)
    return result if low <= result <= high else UNSPECIFIED


def cast(x, dtype):
    if dtype == "bool":
        return x != 0
    if dtype in FORMATS:
        result = rounded(x, dtype)
        if dtype == "bfloat16" and not same(result, rounded(rounded(x, "float32"), dtype)):
            return UNSPECIFIED  # NumPy's bfloat16 rounds through float32, and a GPU does not
        return x if isinstance(x, Product) and result == x else result
    if isinstance(x, float):
        low, high = LIMITS[dtype]
        return 0 if x != x else int(min(max(x, low), high))
    return wrapped(int(x), dtype)


def reinterpret(x, source, dtype):
    if x != x:
        return UNSPECIFIED  # a NaN's bits
    return np.array(x, numpy_type(source)).view(numpy_type(dtype)).item()


def _integral(function):
    return lambda x, _: math.copysign(function(x), x) if math.isfinite(x) else x


def _scale_split(x, high, low, dtype):
    parts = (rounded(x * factor, "float32") for factor in (high, low))
    return rounded(rounded(operator.add(*parts), "float32"), dtype)


def _round_to_odd(x, dtype):
    """Twelve significant bits, the last of which is set if any after it was."""
    if x == 0 or not math.isfinite(x):
        return float(x)
    step = Fraction(2) ** (math.frexp(x)[1] - 12)
    digits, rest = divmod(abs(Fraction(x)), step)
    return math.copysign(rounded((digits | bool(rest)) * step, dtype), x)


FUNCTIONS = {
    "floor": _integral(math.floor),
    "ceil": _integral(math.ceil),
    "trunc": _integral(math.trunc),
    "fabs": lambda x, _: abs(x),
    "isnan": lambda x, _: x != x,
    "likely": lambda x, _: x,
    "pow": lambda x, n, dtype: _multiply(x, x, dtype) if n == 2 else UNSPECIFIED,
    "power2": lambda x, dtype: _multiply(x, x, dtype),  # what ExpandPow makes of that
    # The package's own operations, as its manual defines them.
    "saturate": cast,
    "scale_split": _scale_split,
    "round_to_odd": _round_to_odd,
    "verbatim": lambda x, _: x,
    "multiply": lambda a, b, dtype: rounded(a * b, dtype),
    "scale": lambda x, r, dtype: rounded(rounded(x * r, "float32"), dtype),
}
