import math
from fractions import Fraction

import numpy as np
import pytest
from tvm import tirx
from tvm.ir import Var
from tvm.ir.prim import Broadcast, Cast, Div, FloatImm, IntImm, Let, Mul, Sub
from tvm.target import Target

from tests.rules import programs as p
from tests.rules.programs import CUDA, FLOATS, LLVM, TURING, i
from tvm_passes import Options, intrinsics
from tvm_passes.analysis import reciprocal
from tvm_passes.execution import build, sass
from tvm_passes.transform import ExpandConstantDivision

pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning")
x = Var("x", "float32")


def over(dtype, c):
    return Div(Var("x", dtype), FloatImm(dtype, c))


def needs_two_multipliers(divisors):
    return [c for c in divisors.tolist() if reciprocal.single_multiplier(c, "float16") is None]


@pytest.mark.parametrize(
    ("e", "target", "options", "rule"),
    [
        (over("float32", 0.0), None, {}, "division_by_zero"),
        (over("float64", 2.0**-60), None, {}, "division_by_power_of_two"),
        (over("float16", -8), CUDA, {}, "division_by_power_of_two"),
        (over("float16", 2.0**15), CUDA, {}, "half_by_one_multiplier"),
        (over("float16", 3), None, {}, "half_by_one_multiplier"),
        (over("bfloat16", 47), CUDA, {}, "half_by_one_multiplier"),
        (over("float32", 47), CUDA, {}, "float32_by_two_multipliers"),
        (over("float32", 47), CUDA, {"exact_math": False}, "uncontracted_division"),
        (over("float32", 47), CUDA, {"inexact_reciprocal": True}, "inexact_reciprocal"),
        (over("float64", 47), LLVM, {"inexact_reciprocal": True}, "inexact_reciprocal"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_each_rule_fires(e, target, options, rule):
    result, fired = p.rewritten(ExpandConstantDivision, e, target, **options)
    assert type(result) is not Div and list(fired) == [rule]


@pytest.mark.parametrize(
    ("e", "target"),
    [
        (over("float32", 47), LLVM),
        (over("float32", 47), None),
        (over("float64", 47), CUDA),
        (over("bfloat16", 47), LLVM),
        (over("bfloat16", 47), TURING),
        (Div(Cast("float32", i), FloatImm("float32", 47)), CUDA),
        (Div(FloatImm("float32", 47), FloatImm("float32", 47)), CUDA),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_an_inexact_product_is_not_made_by_default(e, target):
    p.assert_stays(ExpandConstantDivision, e, target)


@pytest.mark.parametrize(
    "e",
    [
        *(over("float32", c) for c in (2.0**127, 2.0**-128, 3e38, 1e-40, math.inf, math.nan)),
        over("bfloat16", 2.0**-130),
        Div(x, Var("y", "float32")),
        Div(Var("k", "int32"), IntImm("int32", 8)),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_no_option_allows_these(e):
    p.assert_stays(ExpandConstantDivision, e, CUDA, inexact_reciprocal=True)


def test_the_constant_is_found_through_casts_broadcasts_and_bindings():
    eighth, rule = FloatImm("float32", 0.125), "division_by_power_of_two"
    eight = Cast("float32", Cast("float16", FloatImm("float64", 8.001)))
    p.assert_becomes(ExpandConstantDivision, Div(x, eight), Mul(x, eighth), rule)
    v, c = Var("v", "float32x4"), Var("c", "int32")
    e = Let(c, 8, Div(v, Cast("float32x4", Broadcast(c, 4))))
    p.assert_becomes(ExpandConstantDivision, e, Let(c, 8, Mul(v, Broadcast(eighth, 4))), rule)


def check_quotients(device, dtype, divisors, **arguments):
    values = p.floats(dtype)
    results = p.run(
        device, lambda v: [Div(v, FloatImm(dtype, c)) for c in divisors], values, **arguments
    )
    for c, result in zip(divisors, results, strict=True):
        p.assert_same(result, values / values.dtype.type(c), values, label=c)


@pytest.mark.parametrize(("lanes", "protect"), [(1, True), (8, False)])
def test_fp16_quotients_of_every_dividend(device, lanes, protect):
    hard = needs_two_multipliers(np.arange(20, 220, dtype="float16"))[:3]
    divisors = [0.0, -0.0, 8, -0.5, 2.0**15, 2.0**-24, 3, 26, -0.1, 1e-6, 65504, *hard, -hard[0]]
    rules = ["division_by_zero", "half_by_one_multiplier", "half_by_two_multipliers"]
    check_quotients(device, "float16", divisors, lanes=lanes, fires=rules, protect_data=protect)


@pytest.mark.slow
def test_more_fp16_divisors_without_a_single_multiplier(cuda):
    hard = needs_two_multipliers(p.every("float16")[1:0x7C00:31])
    assert hard and all(map(reciprocal.split_multiplier, hard))
    check_quotients(cuda, "float16", hard, fires=["half_by_two_multipliers"])


def test_bf16_quotients_of_every_dividend(device):
    divisors = [0.0, -0.0, 8, 2.0**-126, 2.0**126, 3, -47, 0.1, 1e-30, 1e30]
    check_quotients(device, "bfloat16", divisors, lanes=2, fires=["division_by_power_of_two"])


@pytest.mark.parametrize("dtype", FLOATS[2:])
@pytest.mark.parametrize("protect", [True, False])
def test_wider_quotients(device, dtype, protect):
    divisors = [0.0, -0.0, 8, -(2.0**60), 0.25, 47]
    check_quotients(device, dtype, divisors, fires=["division_by_zero"], protect_data=protect)


def hard_dividends(c):
    """Those whose quotient is nearly halfway, at every scale, and those near underflow."""
    hard = np.array([*reciprocal.nearly_halfway(c, 32), 2**24 - 1], "float64")
    scaled = np.ldexp(hard[:, None], np.arange(-170, 105))
    halfway = (np.arange(2000) + 0.5) * c
    subnormal = np.ldexp(np.round(halfway)[:, None] + [-1, 0, 1], -149)
    return np.concatenate([scaled.ravel(), subnormal.ravel()]).astype("float32")


def test_fp32_quotients_that_are_hard_to_round(cuda):
    divisors = [2**0.5, 32**0.5, 3, 6, 10, 255, 384, 10000, 0.7, 1e-6, 2**24 - 2, 2 - 2**-23]
    divisors = np.float32(divisors).tolist()
    x = np.concatenate([p.floats("float32"), *map(hard_dividends, divisors)])
    x = np.concatenate([x, -x])

    def compute(v):
        return [Div(v, FloatImm("float32", c)) for c in divisors]

    results = p.run(cuda, compute, x, lanes=4, fires=["float32_by_two_multipliers"])
    for c, result in zip(divisors, results, strict=True):
        p.assert_same(result, x / np.float32(c), x, label=c)


def test_fp32_multipliers_are_refused_exactly_where_some_dividend_goes_wrong():
    drawn = np.random.default_rng(0).uniform(1, 2, 300).astype("float32").tolist()
    refused = [c for c in drawn if reciprocal.float32_multipliers(c) is None]
    assert 0 < len(refused) < 30
    x = np.arange(2**23, 2**24, dtype="float32")
    for c in [*refused[:2], *drawn[:2]]:
        high = np.floor(2**24 / c) / 2**24
        low = np.float32(float(1 / Fraction(c) - Fraction(high)))
        total = x.astype(np.longdouble) * high + x * low  # wide enough to play the FMA
        assert (total.astype("float32") != x / np.float32(c)).any() == (c in refused)


def test_fast_math_multiplies_by_the_reciprocal_as_stock_does(cuda):
    values = np.arange(1, 200, dtype="float32")
    (result,) = p.run(cuda, lambda v: [v / FloatImm("float32", 47)], values, exact_math=False)
    p.assert_same(result, values * (1 / np.float32(47)))


def test_inexact_reciprocal_is_one_product(device):
    values = np.arange(1, 200, dtype="float64")
    (result,) = p.run(
        device, lambda v: [v / FloatImm("float64", 47)], values, inexact_reciprocal=True
    )
    p.assert_same(result, values * (1 / 47))
    assert (result != values / 47).any()


def softmax_exponent(v, largest):
    return [Sub(Div(v, FloatImm(v.ty.dtype, 1e-6)), largest)]


@pytest.mark.parametrize("inexact", [False, True])
def test_cuda_does_not_contract_the_product(inexact):
    def opcodes(pipeline):
        func = p.elementwise(softmax_exponent, ["float32"] * 2, 32)
        options = Options(inexact_reciprocal=inexact, exact_math=False)
        with build.source_only():
            source = build.cuda_source(build.build(func, CUDA, pipeline, options))
        return {op.split(".")[0] for op in sass.kernels(source)["main_kernel"].opcodes}

    assert "FFMA" in opcodes(build.STOCK)
    assert {"FMUL", "FADD", "FFMA"} & opcodes(build.OURS) == {"FMUL", "FADD"}


def test_fast_math_obeys_the_flag_for_precise_division(monkeypatch):
    func = p.elementwise(softmax_exponent, ["float32"] * 2, 32)
    with build.source_only():
        source = build.cuda_source(build.build(func, CUDA, options=Options(exact_math=False)))
    assert "FCHK" not in sass.kernels(source)["main_kernel"].opcodes
    monkeypatch.setenv("TVM_CUDA_NVRTC_EXTRA_OPTS", "--prec-div=true")
    assert "FCHK" in sass.kernels(source)["main_kernel"].opcodes


@pytest.mark.parametrize("protect", [True, False])
def test_llvm_does_not_contract_the_product(protect):
    def assembly(compute):
        func = p.elementwise(compute, ["float32"] * 2, 32, lanes=4, on_cuda=False)
        target = Target({"kind": "llvm", "mtriple": "x86_64-linux-gnu", "mcpu": "haswell"})
        options = Options(inexact_reciprocal=True, protect_data=protect)
        return build.build(func, target, options=options).mod.inspect_source("asm")

    assert "vfmadd" in assembly(lambda v, w: [v * FloatImm("float32", 1e6) + w])
    divided = assembly(lambda v, w: [v / FloatImm("float32", 1e-6) + w])
    assert "vmulps" in divided and "vfmadd" not in divided and "vdiv" not in divided


@pytest.mark.parametrize("loose", [False, True])
def test_softmax_at_a_tiny_temperature(device, loose):
    logits = np.random.default_rng(0).uniform(5, 30, (2, 64)).astype("float32")

    def compute(u, v):
        scaled = [w / FloatImm("float32", 1e-6) for w in (u, v)]
        powers = [tirx.exp(w - tirx.max(*scaled)) for w in scaled]
        return [powers[0] / (powers[0] + powers[1])]

    options = dict.fromkeys(["assume_no_nan", "inexact_reciprocal", "clamp_to_finite"], loose)
    (result,) = p.run(device, compute, *logits, **options)
    np.testing.assert_allclose(result, logits[0] > logits[1], atol=1e-6)


def test_a_constant_that_cuda_would_misprint_is_passed_by_its_bits():
    result, _ = p.rewritten(ExpandConstantDivision, over("float64", 2.0**60), CUDA)
    assert intrinsics.verbatim.made(result.b)
