import itertools
import math
from fractions import Fraction

import ml_dtypes
import numpy as np
import pytest
from tvm import tirx
from tvm.ir import Var
from tvm.ir.prim import Add, Broadcast, Cast, FloatImm, IntImm, Max, Min, Mul
from tvm.script import tirx as T

from tests.rules import programs as p
from tests.rules.programs import CUDA, FLOATS, INTEGERS, LLVM, i, j, numpy_type
from tvm_passes import intrinsics, ir
from tvm_passes.analysis import constants
from tvm_passes.transform import NormalizeCasts

pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning")
ALL = ("bool", *INTEGERS, *FLOATS)
x = Var("x", "float32")


def f32(value):
    return FloatImm("float32", value)


def saturated(values, dtype):
    info = np.iinfo(dtype)
    clamped = (
        0 if v != v else min(max(v, info.min), info.max) for v in values.astype("f8").tolist()
    )
    return np.array([int(v) for v in clamped], dtype)


def samples(dtype):
    if dtype == "bool":
        return np.array([False, True])
    if dtype in FLOATS:
        values = [
            0.0,
            -0.0,
            0.1,
            0.5,
            -2.7,
            200.5,
            2049,
            65519,
            65520,
            -1e9,
            3e9,
            1e19,
            1e-7,
            1e-40,
        ]
        return np.array([*values, 1e300, np.inf, -np.inf, np.nan]).astype(numpy_type(dtype))
    info = np.iinfo(dtype)
    # Nearer to 2^63 or 2^64, CUDA's headers overflow in their CPU code for bfloat16.
    largest = info.max - (info.max >> 20 if info.bits == 64 else 0)
    values = [info.min, -1, 0, 1, 127, 259, 2049, 65520, 2**24 + 1, 2**53 + 1, largest]
    return np.array([v for v in values if info.min <= v <= info.max], dtype)


def literal(value):
    if str(value.dtype) in FLOATS:
        return FloatImm(str(value.dtype), float(value))
    return ir.const(int(value), str(value.dtype))


@pytest.mark.parametrize("dtype", ["int32", "float16", "float32x4"])
def test_a_cast_to_the_same_type_goes(dtype):
    v = Var("v", dtype)
    p.assert_becomes(NormalizeCasts, Cast(dtype, v), v, "same_type")


@pytest.mark.parametrize(
    ("source", "value", "dtype", "expected"),
    [
        ("float32", -1e9, "float16", -math.inf),
        ("float32", 65519.996, "float16", 65504.0),
        ("float16", 0.1, "float32", 0.0999755859375),
        ("float32", 0.5, "bool", 1),
        ("float32", math.nan, "bool", 1),
        ("float32", math.inf, "int32", 2**31 - 1),
        ("float32", -math.inf, "uint8", 0),
        ("float32", math.nan, "int64", 0),
        ("float64", 1e30, "uint64", 2**64 - 1),
        ("int32", 300, "int8", 44),
        ("int8", -1, "uint64", 2**64 - 1),
        # Each of these would come out otherwise if it were rounded twice.
        ("float64", 1 + 2**-8 + 2**-40, "bfloat16", 1 + 2**-7),
        ("float64", 1 + 2**-11 + 2**-40, "float16", 1 + 2**-10),
        ("int64", 2**60 + 2**36 + 1, "float32", 2.0**60 + 2.0**37),
    ],
)
def test_constant_casts_fold(source, value, dtype, expected):
    before = FloatImm(source, value) if source in FLOATS else IntImm(source, value)
    after = FloatImm(dtype, expected) if dtype in FLOATS else IntImm(dtype, expected)
    p.assert_becomes(NormalizeCasts, Cast(dtype, before), after, "constant_cast")
    vector = Cast(f"{dtype}x4", Broadcast(before, 4))
    p.assert_becomes(NormalizeCasts, vector, Broadcast(after, 4), "constant_cast")


@pytest.mark.parametrize("dtype", ["float16", "bfloat16"])
def test_rounding_at_every_midpoint(dtype):
    values = np.sort(p.every(dtype)[: 2**15].astype("f8"))
    values = values[np.isfinite(values)].tolist()
    top = 2 * values[-1] - values[-2]
    for k, (low, high) in list(enumerate(itertools.pairwise([*values, top])))[::7]:
        middle, above = Fraction(low + high) / 2, math.inf if high == top else high
        assert constants.rounded(middle, dtype) == (above if k % 2 else low)
        assert constants.rounded(middle + Fraction(1, 2**200), dtype) == above
        assert constants.rounded(-middle + Fraction(1, 2**200), dtype) == -low


@pytest.mark.parametrize(
    "source",
    [t if t == "float32" else pytest.param(t, marks=pytest.mark.slow) for t in ALL],
)
def test_a_folded_cast_is_the_run_time_cast(device, source):
    values = samples(source)

    def compute(v):
        return [Cast(t, operand) for t in ALL for operand in (v, *map(literal, values))]

    results = p.run(device, compute, values, fires=["constant_cast"])
    for k, dtype in enumerate(ALL):
        at_run_time, *folded = results[k * (len(values) + 1) :][: len(values) + 1]
        exact = np.array([a[0] for a in folded])
        p.assert_same(at_run_time, exact, values, label=dtype)


def test_a_cast_to_bf16_rounds_once(device):
    ties = [(2**8 + k) * 2**shift for k in (1, 3) for shift in (0, 22, 44, 53)]
    whole = np.array([sign * (t + d) for t in ties for d in (-1, 0, 1) for sign in (1, -1)])
    inputs = [whole, whole.astype("uint64"), whole.astype("int32")]
    inputs += [np.ldexp(whole.astype("float64"), e) for e in (-52, -186, 74)]
    inputs.append(
        np.resize([np.nan, np.inf, -0.0, 2.0**-134, np.nextafter(2.0**-134, 1)], len(whole))
    )
    fires = ["single_rounding"] * (device.name == "llvm")
    safe = [np.where(a > 2**64 - 2**44, 0, a) if a.dtype == "uint64" else a for a in inputs]
    results = p.run(
        device, lambda *v: [Cast("bfloat16", w) for w in v], *safe, lanes=2, fires=fires
    )
    for values, result in zip(safe, results, strict=True):
        expected = [constants.rounded(v, "bfloat16") for v in values.tolist()]
        p.assert_same(result, np.array(expected).astype(result.dtype), values)


def test_only_llvm_and_wide_operands_need_help_to_round_once():
    p.assert_stays(NormalizeCasts, Cast("bfloat16", j), CUDA)
    for operand in (i, x, Var("s", "int16")):
        p.assert_stays(NormalizeCasts, Cast("bfloat16", operand), LLVM)
    assert p.rewritten(NormalizeCasts, Cast("bfloat16", j), LLVM)[1] == {"single_rounding": 1}


def test_round_trips_go_exactly_when_no_value_changes():
    for source, middle in itertools.permutations(ALL, 2):
        small = source != "bool" and numpy_type(source).itemsize <= 2
        values = (
            p.every(source) if small else p.floats(source) if source in FLOATS else samples(source)
        )

        def convert(a, dtype):
            to_integer = str(a.dtype) in FLOATS and dtype in INTEGERS
            return saturated(a, dtype) if to_integer else a.astype(numpy_type(dtype))

        values = values[:: 1 if len(values) < 2**16 else 51]
        lossless = not p.mismatches(values, convert(convert(values, middle), source)).any()
        v = Var("v", source)
        result, fired = p.rewritten(NormalizeCasts, Cast(source, Cast(middle, v)))
        assert result.same_as(v) == bool(fired["round_trip"]) == lossless, (source, middle)


@pytest.mark.parametrize("middle", ["int8", "uint8", "float16", "bfloat16"])
def test_bounds_make_a_round_trip_lossless(middle):
    p.assert_becomes(NormalizeCasts, Cast("int32", Cast(middle, i)), i, "round_trip")
    for index in (j, i * 1000, i * -1000):
        assert not p.rewritten(NormalizeCasts, Cast("int32", Cast(middle, index)))[1]["round_trip"]


def test_cuda_keeps_the_cast_that_wraps_a_narrow_sum():
    a = Var("a", "int8")
    e = Cast("int8", Cast("int32", Add(a, a)))
    p.assert_stays(NormalizeCasts, e, CUDA)
    p.assert_becomes(NormalizeCasts, e, Add(a, a), "round_trip", LLVM)


@pytest.mark.parametrize("lanes", [1, pytest.param(4, marks=pytest.mark.slow)])
@pytest.mark.parametrize("source", FLOATS)
def test_float_to_integer_saturates(device, source, lanes):
    values = p.floats(source)
    results = p.run(
        device,
        lambda v: [Cast(t, v) for t in INTEGERS],
        values,
        lanes=lanes,
        fires=["saturating_cast"],
        protect_data=lanes == 1,
    )
    for dtype, result in zip(INTEGERS, results, strict=True):
        p.assert_same(result, saturated(values, dtype), values, label=dtype)


@pytest.mark.parametrize("lanes", [1, 4])
@pytest.mark.parametrize("source", ["float16", "float32"])
def test_a_rounded_float_saturates(llvm, source, lanes):
    ties = (np.arange(-65000, 65000, 7) + 0.5).astype(source)
    values = np.concatenate([p.floats(source), ties, np.nextafter(ties, 0)])
    values = values[: len(values) // 4 * 4]
    narrow = ["int8", "uint8", "int16", "uint16"]
    results = p.run(llvm, lambda v: [Cast(t, tirx.round(v)) for t in narrow], values, lanes=lanes)
    for dtype, result in zip(narrow, results, strict=True):
        p.assert_same(result, saturated(np.rint(values), dtype), values, label=dtype)


def test_nested_casts_build_in_linear_time(device):
    def nested(v):
        for _ in range(24):
            v = Cast("float32", Cast("int8", Mul(v, f32(1.5))))
        return [v]

    (result,) = p.run(device, nested, np.array([np.nan, 1, 2, -np.inf], "float32"), lanes=2)
    assert result.tolist() == [0, 1, 127, -128]


def test_eight_halves_saturate_to_eight_bytes(device):
    values = p.every("float16")
    (result,) = p.run(device, lambda v: [Cast("int8", v)], values, lanes=8)
    p.assert_same(result, saturated(values, "int8"), values)


@pytest.mark.parametrize(
    ("value", "clamped"),
    [
        (Min(intrinsics.maximum(x, f32(-128)), f32(127)), False),
        (Max(intrinsics.minimum(tirx.round(x), f32(127.5)), f32(-128.5)), False),
        (tirx.floor(Mul(Cast("float32", i), f32(2.5))), False),
        (Min(intrinsics.maximum(x, f32(-128)), f32(128)), True),
        (Min(intrinsics.maximum(x, f32(-129)), f32(127)), True),
        (Min(Max(x, f32(-128)), f32(127)), True),  # a NaN passes through
        (Min(f32(127), Max(f32(-128), x)), True),
        (Max(x, f32(0)), True),
        (Mul(Cast("float32", i), f32(20)), True),
        (Cast("float32", j), True),
    ],
    ids=str,
)
def test_no_clamp_where_bounds_make_it_needless(value, clamped):
    result, _ = p.rewritten(NormalizeCasts, Cast("int8", value))
    assert intrinsics.saturate.made(result) == clamped


def test_a_cast_without_its_clamp_is_still_right(device):
    values = p.floats("float32")

    def compute(v):
        return [Cast("int8", Min(Max(v, f32(-128)), f32(127)))]

    (result,) = p.run(device, compute, values[values == values])
    p.assert_same(result, saturated(values[values == values], "int8"))


def test_a_float_cast_in_a_launch_size(cuda):
    @T.prim_func(s_tir=True)
    def main(a: T.handle):
        n = T.int32()
        A = T.match_buffer(a, (n,), "int32")
        for b in T.thread_binding(
            T.Cast("int32", T.ceil(T.Cast("float32", n) / 3.0)), "blockIdx.x"
        ):
            A[b] = b

    assert cuda.run(main, np.full(7, -1, "int32")).args[0].tolist() == [0, 1, 2, -1, -1, -1, -1]


NARROWING = [
    ("float32", "float16"),
    ("float32", "bfloat16"),
    ("float64", "float32"),
    ("float64", "float16"),
    ("bfloat16", "float16"),
]


@pytest.mark.parametrize("clamp", [False, True])
def test_float_to_narrower_float(device, clamp):
    inputs = {source: np.resize(p.floats(source), 2**16) for source, _ in NARROWING}

    def compute(*values):
        operands = dict(zip(inputs, values, strict=True))
        return [Cast(dtype, operands[source]) for source, dtype in NARROWING]

    fires = ["finite_cast"] * clamp
    results = p.run(device, compute, *inputs.values(), lanes=2, fires=fires, clamp_to_finite=clamp)
    for (source, dtype), result in zip(NARROWING, results, strict=True):
        values, largest = inputs[source].astype("f8"), float(ml_dtypes.finfo(dtype).max)
        if clamp:
            values = np.where(np.isfinite(values), np.clip(values, -largest, largest), values)
        expected = values.astype(numpy_type(dtype))
        p.assert_same(result, expected, values, label=(source, dtype))


def test_clamp_to_finite_touches_only_casts_that_can_overflow():
    half = Var("h", "float16")
    p.assert_stays(NormalizeCasts, Cast("float16", x))
    for e in (Cast("bfloat16", half), Cast("float16", Min(Max(x, f32(-1)), f32(1)))):
        p.assert_stays(NormalizeCasts, e, clamp_to_finite=True)
    once, fired = p.rewritten(NormalizeCasts, Cast("float16", x), clamp_to_finite=True)
    assert fired["finite_cast"]
    p.assert_stays(NormalizeCasts, once, clamp_to_finite=True)
    for value, expected in ((-1e9, -65504), (math.inf, math.inf)):
        folded = FloatImm("float16", expected)
        e = Cast("float16", f32(value))
        p.assert_becomes(NormalizeCasts, e, folded, "constant_cast", clamp_to_finite=True)
