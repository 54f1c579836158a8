"""Matrix products agree with float64 NumPy, in every version, layout and type."""

import numpy as np
import pytest

from tests.schedules.multiplying import assert_rounded_once, exact, operands, product, scheduled
from tvm_passes.execution.devices import Misaligned

slow = pytest.mark.slow


def run(program, left, right, dtype, misaligned=None, out=None, **sizes):
    """Checks one call. Returns the number of the kernel that ran."""
    args = operands(left, right, dtype, **sizes)
    expected, slack = exact(left, right, *args)
    args.append(np.full(expected.shape, np.nan, out or dtype))
    if misaligned is not None:
        args[misaligned] = Misaligned(args[misaligned])
    result = program(*args)
    assert_rounded_once(result.args[-1], expected, slack)
    (kernel,) = result.kernels
    return int(kernel.partition("kernel_")[2] or 0)


def marked(cases, quick):
    """The first `quick` cases run in `make test`, and the others with the slow tests."""
    return [pytest.param(*case, marks=[slow] * (k >= quick)) for k, case in enumerate(cases)]


@pytest.mark.parametrize(
    ("left", "right", "dtype"),
    marked([("mk", "nk", "float16"), ("mk", "kn", "float32"), ("mk", "kn", "bfloat16")], quick=2),
)
def test_the_host_chooses_by_rows_and_alignment(cuda, left, right, dtype):
    sizes = {"n": 136, "k": 328}
    program = cuda.build(scheduled(product(left, right, dtype, **sizes)))
    few_rows, small_tiles, large_tiles, scalar_loads = range(4)
    for m, kernel in {1: few_rows, 32: few_rows, 33: small_tiles}.items():
        assert run(program, left, right, dtype, m=m, **sizes) == kernel
    for argument in range(3):
        assert run(program, left, right, dtype, argument, m=9, **sizes) == scalar_loads
    shapes = (9000, 328), [sizes[x] for x in right], (9000, 136)
    (launch,) = program.launches(*(np.empty(shape, dtype) for shape in shapes))
    assert launch.kernel == program.kernels[large_tiles]
