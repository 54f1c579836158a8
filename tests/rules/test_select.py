import itertools
import math
import operator

import numpy as np
import pytest
from tvm import tirx
from tvm.ir import Var
from tvm.ir.prim import GE, GT, LE, LT, Broadcast, Cast, FloatImm, IntImm, Max, Min, Ramp, Select

from tests.rules import programs as p
from tests.rules.programs import CUDA, LLVM, TURING, i, j, n
from tvm_passes import intrinsics, ir
from tvm_passes.transform import SelectToMinMax

pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning")
COMPARE = {LT: operator.lt, LE: operator.le, GT: operator.gt, GE: operator.ge}
a, b, x, y = Var("a", "int32"), Var("b", "int32"), Var("x", "float32"), Var("y", "float32")


def if_then_else(condition, then, otherwise):
    return ir.call(ir.IF_THEN_ELSE, [condition, then, otherwise], ir.dtype_of(then))


def f32(value):
    return FloatImm("float32", value)


def selects(u, v, select=Select, compare=None):
    """Every select between u and v on their comparison."""
    return [
        select((compare[kind] if compare else kind)(*operands), *arms)
        for kind in COMPARE
        for operands in ((u, v), (v, u))
        for arms in ((u, v), (v, u))
    ]


def clamps(v, low, high, select=Select, compare=None):
    """Every nest of two selects that clamps v, if low <= high."""
    found = []
    for outer, inner, (first, second) in itertools.product(
        (LT, LE), (LT, LE), ((low, high), (high, low))
    ):

        def step(kind, limit, rest, flipped):
            kind = compare[kind] if compare else kind
            beyond = (v, limit) if limit is low else (limit, v)
            if flipped:
                return select(kind(*beyond[::-1]), rest, limit)
            return select(kind(*beyond), limit, rest)

        for flips in itertools.product((False, True), repeat=2):
            found.append(step(outer, first, step(inner, second, v, flips[1]), flips[0]))
    return found


@pytest.mark.parametrize("select", [Select, if_then_else])
@pytest.mark.parametrize("dtype", ["int32", "uint8", "int64x4"])
def test_every_integer_select_between_compared_values_goes(select, dtype):
    u, v = Var("u", dtype), Var("v", dtype)
    picks = selects(1, 2, lambda c, then, otherwise: then if c else otherwise, COMPARE)
    for e, pick in zip(selects(u, v, select), picks, strict=True):
        result, fired = p.rewritten(SelectToMinMax, e)
        assert type(result) is (Min if pick == 1 else Max)
        assert {result.a, result.b} == {u, v} and fired["select_is_extremum"]


def test_a_limit_that_is_off_by_one_in_the_comparison():
    p.assert_becomes(SelectToMinMax, Select(a < 6, a, 5), Min(a, 5), "select_is_extremum")
    p.assert_becomes(SelectToMinMax, Select(a > -1, a, 0), Max(a, 0), "select_is_extremum")
    for e in (Select(a < 7, a, 5), Select(a < 4, a, 5), Select(a <= 6, a, 5)):
        p.assert_stays(SelectToMinMax, e)


@pytest.mark.parametrize(
    "e",
    [
        Select(a < b, a, b + 1),
        Select(tirx.EQ(a, b), a, b),
        Select(a <= 3, Max(a, 5), 3),
        Select(a <= b, Max(a, 0), b),
        Select(a <= 9, Max(b, 0), 9),
        Select(a <= 9, Min(a, 0), 9),
        Select(a < b, *[tirx.call_extern("int32", "next")] * 2),
        Min(j, 7),
        Max(a + 1, a),
    ],
    ids=str,
)
def test_other_integer_forms_stay(e):
    p.assert_stays(SelectToMinMax, e)


@pytest.mark.parametrize("select", [Select, if_then_else])
def test_integer_clamps(select):
    low, high = IntImm("int32", -3), n
    expected = Min(Max(a, low), high)
    written = [select(a <= high, Max(a, low), high), select(low <= a, Min(a, high), low)]
    for e in written + clamps(a, low, high, select):
        p.assert_becomes(SelectToMinMax, e, expected, "select_is_clamp")


def test_a_guarded_load_stays_guarded():
    low = tirx.decl_buffer((8,), "int32")[a] % 4
    p.assert_stays(SelectToMinMax, if_then_else(a <= 7, Max(a, low), IntImm("int32", 7)))
    assert p.rewritten(SelectToMinMax, Select(a <= 7, Max(a, low), 7))[1]["select_is_clamp"]


@pytest.mark.parametrize("dtype", ["int8", pytest.param("uint8", marks=pytest.mark.slow)])
def test_integer_selects_on_every_pair(device, dtype):
    u, v = (w.ravel() for w in np.meshgrid(p.every(dtype), p.every(dtype)))

    def forms(u, v, const, select, compare=None):
        near = [
            select((compare[kind] if compare else kind)(u, const(c)), u, const(5))
            for kind in COMPARE
            for c in (4, 6)
        ]
        limits = [(const(3), const(9)), (const(9), const(3))]
        clamped = [e for pair in limits for e in clamps(u, *pair, select, compare)[::3]]
        return selects(u, v, select, compare) + near + clamped

    results = p.run(
        device,
        lambda u, v: forms(u, v, lambda c: IntImm(dtype, c), Select),
        u,
        v,
        fires=["select_is_extremum", "select_is_clamp"],
    )
    expected = forms(u, v, np.dtype(dtype).type, np.where, COMPARE)
    for k, (result, want) in enumerate(zip(results, expected, strict=True)):
        p.assert_same(result, want, u, v, label=k)


@pytest.mark.parametrize(
    ("e", "expected"),
    [
        (Min(i, 7), i),
        (Max(j, n - 1), n - 1),
        (Max(Cast("int32", Var("u", "uint8")), 0), Cast("int32", Var("u", "uint8"))),
        (Min(Ramp(i * 4, 1, 4), Broadcast(31, 4)), Ramp(i * 4, 1, 4)),
        (Min(Cast("float32", i), f32(8)), Cast("float32", i)),
    ],
    ids=str,
)
def test_bounds_decide_an_extremum(e, expected):
    p.assert_becomes(SelectToMinMax, e, expected, "decided_extremum")


def test_bounds_decide_a_select():
    p.assert_becomes(SelectToMinMax, Select(j < n, x, y), x, "decided_select")
    p.assert_stays(SelectToMinMax, Min(Ramp(i * 4, 1, 4), Broadcast(30, 4)))
    p.assert_stays(SelectToMinMax, Min(x, f32(math.inf)))


@pytest.mark.parametrize(
    ("condition", "arms", "intrinsic", "except_for"),
    [
        (GT, "xc", intrinsics.maximum, -0.0),
        (GE, "xc", intrinsics.maximum, 0.0),
        (LT, "cx", intrinsics.maximum_nan, 0.0),
        (LE, "cx", intrinsics.maximum_nan, -0.0),
        (LT, "xc", intrinsics.minimum, 0.0),
        (LE, "xc", intrinsics.minimum, -0.0),
        (GT, "cx", intrinsics.minimum_nan, -0.0),
        (GE, "cx", intrinsics.minimum_nan, 0.0),
    ],
)
def test_float_selects_on_cuda(condition, arms, intrinsic, except_for):
    def select(c):
        return Select(condition(x, f32(c)), *({"x": x, "c": f32(c)}[arm] for arm in arms))

    for c in (6.0, -except_for):
        p.assert_becomes(
            SelectToMinMax, select(c), intrinsic(x, f32(c)), "select_is_extremum", CUDA
        )
    p.assert_stays(SelectToMinMax, select(except_for), CUDA)
    p.assert_stays(SelectToMinMax, select(6.0))
    assert bool(p.rewritten(SelectToMinMax, select(6.0), TURING)[1]) == (arms == "xc")


def test_two_floats_need_assume_no_nan():
    for e in selects(x, y):
        p.assert_stays(SelectToMinMax, e)
        p.assert_stays(SelectToMinMax, e, CUDA)
        p.assert_stays(SelectToMinMax, e, LLVM)
        for target in (None, LLVM, CUDA):
            assert p.rewritten(SelectToMinMax, e, target, assume_no_nan=True)[1]


def test_fp64_on_cuda_stays_a_select():
    d, c = Var("d", "float64"), FloatImm("float64", 6)
    p.assert_stays(SelectToMinMax, Select(d > c, d, c), CUDA)


@pytest.mark.parametrize(
    ("dtype", "lanes", "protect"),
    [
        ("float32", 1, True),
        pytest.param("float16", 4, True, marks=pytest.mark.slow),
        pytest.param("float32", 4, False, marks=pytest.mark.slow),
        pytest.param("bfloat16", 1, True, marks=pytest.mark.slow),
        pytest.param("float64", 2, True, marks=pytest.mark.slow),
    ],
)
def test_float_selects_keep_nan_and_signed_zero(device, dtype, lanes, protect):
    kind = p.numpy_type(dtype).type
    u = p.floats(dtype)
    u = np.concatenate(
        [u[:: 1 + len(u) // 5000], np.array([0.0, -0.0, 6, np.nan] * 2).astype(kind)]
    )
    v = np.concatenate(
        [u[8:][::-1], np.array([-0.0, 0.0, np.nan, 1, 0.0, -0.0, 6, np.nan]).astype(kind)]
    )

    def forms(u, v, const, select, compare=None):
        # Without protect_data, TVM itself takes -0.0 for 0.0.
        limits = [v, const(6), const(0.0), *[const(-0.0)] * protect]
        found = [e for limit in limits for e in selects(u, limit, select, compare)]
        return found + clamps(u, const(-1), const(6), select, compare)

    fires = [] if dtype == "float64" else ["select_is_extremum", "select_is_clamp"]
    if dtype == "bfloat16" and device.name == "llvm":  # a rounding step hides each constant
        fires = []
    results = p.run(
        device,
        lambda u, v: forms(u, v, lambda c: FloatImm(dtype, c), Select),
        u,
        v,
        lanes=lanes,
        fires=fires,
        protect_data=protect,
    )
    for k, want in enumerate(forms(u, v, kind, np.where, COMPARE)):
        p.assert_same(results[k], want, u, v, label=k)


def test_a_select_of_eight_halves(cuda):
    u = p.every("float16")
    zero = FloatImm("float16", 0)
    (result,) = p.run(cuda, lambda u: [if_then_else(u > zero, u, zero)], u, lanes=8)
    p.assert_same(result, np.where(u > 0, u, np.float16(0)), u)


def test_assume_no_nan_is_right_without_nan(device):
    u = np.linspace(-3, 3, 64, dtype="float16")
    results = p.run(device, selects, u, u[::-1], lanes=2, assume_no_nan=True)
    for result, want in zip(results, selects(u, u[::-1], np.where, COMPARE), strict=True):
        p.assert_same(result, want)


@pytest.mark.parametrize(
    ("dtype", "lanes"), [("int32", 8), ("int32", 16), ("float32", 8), ("int16", 3)]
)
def test_a_branch_in_a_vector_that_cuda_cannot_print(cuda, dtype, lanes):
    u, c = np.arange(-24, 24).astype(dtype), tirx.const(3, dtype)
    (result,) = p.run(cuda, lambda u: [if_then_else(u > c, u, c) * c], u, lanes=lanes)
    p.assert_same(result, np.maximum(u, 3) * 3)
