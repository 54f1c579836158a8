"""The option `exact_math`. The math functions are swept in tests/compat."""

import numpy as np
import pytest
from tvm import tirx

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


def instructions(emulator, formula, options):
    func = elementwise(emulator, [VALUES] * 2, [VALUES], lambda x, y: [formula(x, y)])
    (kernel,) = sass.kernels(emulator.build(func, options=options).source).values()
    return kernel.text


def test_nothing_is_flushed(emulator):
    def formula(x, y):
        return tirx.Select(x < y, tirx.max(x * y, x - y), tirx.abs(x) + tirx.floor(y))

    assert ".FTZ" in instructions(emulator, formula, FAST)
    assert ".FTZ" not in instructions(emulator, formula, None)


def test_the_functions_are_not_the_fast_ones(emulator):
    assert "MUFU.SIN" in instructions(emulator, lambda x, _: tirx.sin(x), FAST)
    assert "MUFU.SIN" not in instructions(emulator, lambda x, _: tirx.sin(x), None)
