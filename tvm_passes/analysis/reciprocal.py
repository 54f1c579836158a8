"""Multipliers that replace a division by a constant exactly."""

import functools
import math
from collections.abc import Iterator
from fractions import Fraction

import ml_dtypes
import numpy as np

from tvm_passes.analysis.constants import FORMATS, rounded


def normal_reciprocal(c: float, dtype: str) -> float | None:
    """1 / c rounded to a type, unless that is infinite, subnormal or zero. c is not zero."""
    if not math.isfinite(c):
        return None
    r = rounded(1 / Fraction(c), dtype)
    return r if FORMATS[dtype].smallest_normal <= abs(r) < math.inf else None


def is_power_of_two(c: float) -> bool:
    return abs(math.frexp(c)[0]) == 0.5


@functools.cache
def _magnitudes(dtype: str) -> np.ndarray:
    """Every positive finite value of a 16-bit type, as float32."""
    values = np.arange(1, 2**15, dtype=np.uint16).view(getattr(ml_dtypes, dtype, dtype))
    with np.errstate(invalid="ignore"):
        return values[np.isfinite(values)].astype(np.float32)


@functools.lru_cache(maxsize=4096)
def single_multiplier(c: float, dtype: str) -> float | None:
    """A float32 r for which x * r, rounded to the 16-bit `dtype`, is x / c for every x.

    Each candidate is tried on every x. float32 has over twice the bits of x, so rounding its own
    quotient a second time gives the correctly rounded one.
    """
    if (nearest := normal_reciprocal(abs(c), "float32")) is None:
        return None
    x, narrow = _magnitudes(dtype), getattr(ml_dtypes, dtype, dtype)
    bits = int(np.float32(nearest).view(np.uint32))
    with np.errstate(all="ignore"):
        expected = (x / np.float32(abs(c))).astype(narrow).view(np.uint16)
        for offset in (0, 1, -1, 2, -2):
            r = np.uint32(bits + offset).view(np.float32)
            if np.array_equal((x * r).astype(narrow).view(np.uint16), expected):
                return math.copysign(r, c)
    return None


@functools.lru_cache(maxsize=4096)
def split_multiplier(c: float) -> tuple[float, float] | None:
    """float32 (high, low) with the sign of c that add up to 1 / c, within a part in 2^36.

    c is a float16 and no power of two. `high` has 13 bits, so its product with a float16 is exact
    in float32, and x * high + x * low is as good with an FMA as without. It too is tried on
    every x.
    """
    exact = 1 / Fraction(c)
    step = Fraction(2) ** (math.frexp(exact)[1] - 13)
    high = math.trunc(exact / step) * step
    parts, x = (float(high), rounded(exact - high, "float32")), _magnitudes("float16")
    with np.errstate(all="ignore"):
        product, quotient = x * np.float32(parts[0]) + x * np.float32(parts[1]), x / np.float32(c)
        return parts if np.array_equal(product.astype("f2"), quotient.astype("f2")) else None


def nearly_halfway(c: float, within: int = 8) -> Iterator[int]:
    """The 24-bit integers x for which x / c is nearly halfway between two float32 values.

    With c's significand as an integer C, x * 2^s - C * odd is then at most `within`, for s = 24 or
    25. Every other quotient is further than `within` parts in 2^49 from halfway.
    """
    significand = int(math.frexp(c)[0] * 2**24)
    unit = significand & -significand
    modulus = significand // unit
    for s in (24, 25):
        inverse = pow(2**s // unit, -1, modulus)
        for gap in range(-(within // unit), within // unit + 1):
            if gap:
                yield from range(2**23 + (gap * inverse - 2**23) % modulus, 2**24, modulus)


@functools.lru_cache(maxsize=4096)
def float32_multipliers(c: float) -> tuple[float, float] | None:
    """Positive float32 (high, low) for which fma(x, high, x * low) is x / c, short of underflow.

    Before its last rounding, that is within a part in 2^46 of x / c. So only the few x whose
    quotient is nearly halfway between two floats can go wrong, and each of those is tried.
    """
    if not 2**-24 < c < 2**24 or is_power_of_two(c):
        return None
    exact = 1 / Fraction(c)
    step = Fraction(2) ** (math.frexp(exact)[1] - 24)
    high, low = exact // step * step, rounded(exact % step, "float32")

    def is_right(x: int) -> bool:
        total = x * high + Fraction(rounded(x * low, "float32"))
        return rounded(total, "float32") == rounded(x * exact, "float32")

    return (float(high), low) if all(map(is_right, nearly_halfway(c))) else None
