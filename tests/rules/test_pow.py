import math

import numpy as np
import pytest
from tvm import tirx
from tvm.ir import Var
from tvm.ir.prim import Broadcast, FloatImm, Let, Mul

from tests.rules import exhaustive
from tests.rules import programs as p
from tests.rules.programs import FLOATS
from tvm_passes import intrinsics, ir
from tvm_passes.transform import ExpandPow

pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning")
x, y = Var("x", "float32"), Var("y", "float32")


def power(base, exponent):
    operands = [
        FloatImm("float32", e) if isinstance(e, int | float) else e for e in (base, exponent)
    ]
    return ir.call("tirx.pow", operands, ir.dtype_of(operands[0]))


def exponent(e):
    return tirx.ceil(tirx.log2(e))


@pytest.mark.parametrize(
    ("n", "expected"),
    [
        (0, FloatImm("float32", 1)),
        (1, x),
        (2, Mul(x, x)),
        (3, Mul(Mul(x, x), x)),
        (4, Mul(Mul(x, x), Mul(x, x))),
    ],
)
def test_small_powers_become_products(n, expected):
    p.assert_becomes(ExpandPow, power(x, n), expected, "small_power")


def test_vectors():
    v = Var("v", "float32x4")
    two = Broadcast(FloatImm("float32", 2), 4)
    p.assert_becomes(ExpandPow, power(v, two), Mul(v, v), "small_power")
    expected = intrinsics.ceil_power_of_two(v)
    p.assert_becomes(ExpandPow, power(two, exponent(v)), expected, "next_power_of_two")


def test_both_spellings_and_a_binding():
    expected = intrinsics.ceil_power_of_two(x)
    for e in (power(2, exponent(x)), tirx.exp2(exponent(x))):
        p.assert_becomes(ExpandPow, e, expected, "next_power_of_two")
    bound = Let(y, exponent(x), tirx.exp2(y))
    p.assert_becomes(ExpandPow, bound, Let(y, exponent(x), expected), "next_power_of_two")


@pytest.mark.parametrize(
    "e",
    [
        *(power(x, n) for n in (2.5, 5, -1, math.nan, y)),
        power(3, exponent(x)),
        power(2, tirx.floor(tirx.log2(x))),
        power(2, tirx.ceil(tirx.log(x))),
        tirx.exp(exponent(x)),
        Let(
            y, exponent(tirx.decl_buffer((1,), "float32")[0]), tirx.exp2(y)
        ),  # a store may intervene
        power(tirx.call_extern("float32", "next"), 2),
    ],
    ids=str,
)
def test_other_powers_stay(e):
    p.assert_stays(ExpandPow, e)


def test_nested_powers_stay_small(device):
    def nested(v):
        for _ in range(24):
            v = power(v, 3)
        return [v]

    values = np.array([-1, 0, 1, 0.5], "float32")
    p.assert_same(p.run(device, nested, values, lanes=2)[0], np.array([-1, 0, 1, 0], "float32"))


@pytest.mark.parametrize("dtype", FLOATS)
def test_values(device, dtype):
    values = p.floats(dtype)

    def compute(v):
        return [tirx.exp2(exponent(v)), *(power(v, FloatImm(dtype, n)) for n in range(5))]

    lanes = {"float16": 8, "bfloat16": 1}.get(dtype, 2)
    scale, *powers = p.run(
        device, compute, values, lanes=lanes, fires=["next_power_of_two", "small_power"]
    )
    wide = values.astype("float64")
    fraction, order = np.frexp(wide)
    least = np.where(wide == np.inf, np.inf, np.ldexp(1.0, order - (fraction == 0.5)))
    least = np.where(wide > 0, least, np.where(wide == 0, 0, np.nan))
    p.assert_same(scale, least.astype(values.dtype), values)
    v = values.astype("float64" if dtype == "float64" else "float32")
    square = v * v
    expected = [np.ones_like(v), v, square, square * v, square * square]
    for result, want in zip(powers, expected, strict=True):
        p.assert_same(result, want.astype(values.dtype), values)


def test_a_sample_of_all_fp32_inputs(device):
    name = "power-llvm" if device.name == "llvm" else "power"
    assert not exhaustive.failures(exhaustive.build(name, device), exhaustive.patterns(200))


def test_the_check_fails_on_the_formula_as_written(llvm):
    program = llvm.build(exhaustive.kernel(exhaustive.power_is_right, on_cuda=False), "default")
    assert exhaustive.failures(program, exhaustive.patterns(0))
