"""The option `exact_math`. The math functions are swept in tests/compat."""

import numpy as np
import pytest
from tvm import tirx

from tests.compat.test_math_functions import UNARY
from tests.rules import exhaustive, programs
from tests.semantics.programs import all_pairs, array, check, elementwise
from tvm_passes import Options
from tvm_passes.execution import sass

FAST = Options(exact_math=False)
VALUES = array("float32", 0, -0.0, 1e-45, -3e-42, 1e-38, 0.1, 1, 3, 47, 2e38, np.inf, np.nan)


def arithmetic(x, y):
    is_numpy = isinstance(x, np.ndarray)
    module, by = (np, np.float32(47)) if is_numpy else (tirx, tirx.const(47, "float32"))
    tests = [test.astype("int32") for test in (x < y, x >= y)]
    wide = x.astype("float64")
    square = x * x if is_numpy else tirx.power(x, tirx.const(2, "float32"))
    rounded = module.floor(x), module.ceil(x), (wide * y.astype("float64")).astype("float32")
    return x + y, x - y, x * y, x / y, x / by, module.sqrt(x), wide, square, *rounded, *tests


@pytest.mark.parametrize("lanes", [1, 4, 8])
def test_arithmetic_is_ieee_in_the_source_itself(cuda, lanes):
    """The source is compiled with TVM's own flags, as when an exported library is loaded."""
    program = check(cuda, all_pairs(VALUES), arithmetic, arithmetic, lanes)
    assert "div.rn.f32" in program.source


def compiled(emulator, formula, options=None):
    func = elementwise(emulator, [VALUES] * 2, [VALUES], lambda x, y: [formula(x, y)])
    (kernel,) = sass.kernels(emulator.build(func, options=options).source).values()
    return kernel


def test_nothing_is_flushed(emulator):
    def formula(x, y):
        return tirx.Select(x < y, tirx.max(x * y, x - y), tirx.abs(x) + tirx.floor(y) * x)

    assert ".FTZ" in compiled(emulator, formula, FAST).text
    assert ".FTZ" not in compiled(emulator, formula).text


def test_the_functions_are_not_the_fast_ones(emulator):
    assert "MUFU.SIN" in compiled(emulator, lambda x, _: tirx.sin(x), FAST).text
    assert "MUFU.SIN" not in compiled(emulator, lambda x, _: tirx.sin(x)).text


def test_a_number_over_itself_is_one(cuda):
    x = np.arange(1, 256, dtype="float32")
    check(
        cuda, [x, x], lambda x, y: [(x / y).astype("int32")], lambda x, _: [np.ones(255, "int32")]
    )


@pytest.mark.parametrize("name", ["exp", "exp10", "sigmoid", "sin", "cos", "over-384"])
def test_a_sample_of_all_float32_inputs(cuda, name):
    assert not exhaustive.failures(exhaustive.build(name, cuda), exhaustive.patterns(60))


def evaluated(device, function, x):
    return device.run(elementwise(device, [x], [x], lambda x: [function(x)]), x, x).args[1]


@pytest.mark.parametrize("name", ["sin", "cos"])
def test_angles_next_to_a_quarter_turn_at_every_scale(cuda, name):
    quarters = np.concatenate([np.arange(5000), np.geomspace(5000, 1e38, 5000).round()])
    closest = 16367173 * 2.0**72  # of all floats, to a multiple of pi / 2
    x = np.float32([*quarters * np.pi / 2, *quarters * -np.pi / 2, closest, 2**20, 2**20 + 1])
    x = np.append(x, np.float32(504847.6875))  # the rest is just over 2^-5, and its sine just under
    wanted = getattr(np, name)(x.astype("float64"))
    error = np.abs(evaluated(cuda, getattr(tirx, name), x) - wanted)
    assert (error < 2 * np.spacing(np.abs(wanted).astype("float32"))).all()


@pytest.mark.parametrize("dtype", ["float16", "bfloat16"])
def test_every_16_bit_result_is_within_one_unit(cuda, dtype):
    x = programs.every(dtype)
    names = "sin", "cos", "tan", "tanh", "erf", "sigmoid", "asinh", "log1p"
    results = programs.run(cuda, lambda v: [getattr(tirx, name)(v) for name in names], x)
    for name, result in zip(names, results, strict=True):
        with np.errstate(all="ignore"):
            wanted = UNARY[name](x.astype("float64")).astype(x.dtype)
            steps = np.abs(result.view("int16").astype(int) - wanted.view("int16"))
            assert np.where(np.isnan(wanted), np.isnan(result), steps <= 1).all(), name


def test_the_values_that_models_rely_on_are_exact(cuda):
    x = array("float32", 0, -np.inf, -200, 200)
    assert evaluated(cuda, tirx.exp, x).tolist() == [1, 0, 0, np.inf]
    assert evaluated(cuda, tirx.sigmoid, x).tolist() == [0.5, 0, 0, 1]
    assert evaluated(cuda, tirx.cos, x)[0] == 1


def test_the_common_operations_do_not_branch(emulator):
    def formula(x, y):
        return tirx.erf(x / tirx.const(2**0.5, "float32")) + tirx.sigmoid(y) + tirx.exp(x)

    opcodes = compiled(emulator, formula).opcodes
    assert "BRA" not in opcodes[: opcodes.index("EXIT")]


def test_a_sine_needs_no_stack(emulator):
    assert compiled(emulator, lambda x, _: tirx.sin(x)).stack_bytes == 0
