"""Inputs that once made the code or the guard grow out of proportion."""

import numpy as np
import pytest
from tvm import tirx

from benchmarks import scaling
from tvm_passes import Options, ir
from tvm_passes.execution import build, sass
from tvm_passes.execution.devices import STOCK, Sparse


def source(device, mod, pipeline=build.OURS):
    with build.source_only():
        return build.cuda_source(build.build(mod, device.target, pipeline))


def test_nested_divisions_stay_short_and_right(cuda):
    mod, n = scaling.nested_divisions(8), 13
    program = cuda.build(mod)
    assert len(program.source) < 4 * len(source(cuda, mod, STOCK))
    i = np.arange(n)
    e = i - 5
    for k in range(8):
        e = (e % (n + k) if k % 2 else e // n) + i * (k + 2) - 7
    np.testing.assert_array_equal(program(*[i.astype("float32")] * 2).args[1], e % n)


@pytest.mark.slow
def test_a_resize_stays_short_and_right(cuda):
    mod = scaling.cubic_resize(1)
    ours, stock = cuda.build(mod), cuda.build(mod, STOCK)
    assert len(ours.source) < 4 * len(stock.source)
    builds = cuda.build(mod, options=Options(exact_math=False)), stock, ours
    longest = [max(k.instructions for k in sass.kernels(p.source).values()) for p in builds]
    assert longest[0] < 1.2 * longest[1]
    assert longest[2] < longest[0] + 150  # two exact divisions, and the routine for rare operands
    x = np.random.default_rng(0).random((1, 1, 9, 12), "float32")
    results = [program(x, np.zeros((1, 1, 7, 9), "float32")).args[1] for program in (ours, stock)]
    np.testing.assert_allclose(*results, atol=1e-5)


@pytest.mark.slow
def test_many_requirements_share_one_check(emulator):
    count = 12
    with build.snapshots() as seen:
        program = emulator.build(scaling.concatenation(count))
    branches = [
        s for s in ir.substatements(seen.unsplit["main"].body) if type(s) is tirx.IfThenElse
    ]
    guards = [s.condition for s in branches if ir.op_name(s.condition) == ir.PREFER]
    checks = [e for e in ir.subexpressions(guards[-1]) if ir.op_name(e) == ir.IF_THEN_ELSE]
    assert len(checks) < 5 * count

    def kernels(widths):
        shapes = [(2, width) for width in (*widths, sum(widths))]
        return [x.kernel for x in program.launches(*(Sparse(s, "float32") for s in shapes))]

    small = kernels([3] * count)
    assert kernels([2**20 + 1] * count) != kernels([2**31, *[3] * (count - 1)]) != small
