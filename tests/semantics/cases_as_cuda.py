"""python -m tests.semantics.cases_as_cuda FILE: run a file of arithmetic cases as generated CUDA.

FILE defines `CASES`, each with a `name`, `make()`, `inputs` and `expected`. The cases are written
for llvm, so each runs here in one thread of one block.
"""

import runpy
import sys

import numpy as np
from tvm import s_tir, tirx

from tests.semantics.programs import assert_same
from tvm_passes import Options
from tvm_passes.execution.devices import STOCK, Device, Sparse

# Fast math divides by multiplying with a reciprocal, so 47 / 47 is just below 1, as on stock.
LEFT_TO_FAST_MATH = {"floor_of_exact_quotient"}


def in_one_thread(func):
    def launched(body):
        axis = tirx.IterVar(None, tirx.Var("thread", "int32"), 1, "threadIdx.x")
        return tirx.For(tirx.Var("one", "int32"), 0, 1, tirx.ForKind.THREAD_BINDING, body, axis)

    if isinstance(func.body, s_tir.SBlockRealize):
        root = s_tir.SBlock([], [], [], "root", launched(func.body.block.body))
        return func.with_body(s_tir.SBlockRealize([], True, root))
    return func.with_body(launched(func.body))


def argument(value):
    if not hasattr(value, "cells"):
        return value
    cells = {int(np.ravel_multi_index(at, value.shape)): x for at, x in value.cells.items()}
    return Sparse(value.shape, "uint8", cells)


def check(case, device):
    """A case must give its values by default, and with fast math too unless that decides."""
    outputs = [np.full(e.shape, 77).astype(e.dtype) for e in case.expected]

    def run(**build):
        args = *map(argument, case.inputs), *outputs
        return device.run(in_one_thread(case.make()), *args, **build).args[len(case.inputs) :]

    assert_same(run(), case.expected)
    fast = run(pipeline=STOCK) if case.name in LEFT_TO_FAST_MATH else case.expected
    assert_same(run(options=Options(exact_math=False)), fast)


def main(path):
    cases, device, failed = runpy.run_path(path)["CASES"], Device.for_cuda(), 0
    for case in cases:
        try:
            check(case, device)
        except Exception as error:
            failed += 1
            print(f"{case.name}: {type(error).__name__}: {error}", flush=True)
    print(f"{len(cases) - failed}/{len(cases)} pass on the {device.name}")
    return failed > 0


if __name__ == "__main__":
    sys.exit(main(sys.argv[1]) if len(sys.argv) == 2 else __doc__)
