"""Finds the runs that reach each version of a function's kernels.

Small inputs reach only one version. A version for large launches needs larger inputs. A fallback,
such as the 64-bit one, needs a build that skips the versions before it. Trying a size is cheap,
because the host code alone tells what a run would launch.
"""

import dataclasses
import math
from collections.abc import Callable, Sequence

import numpy as np
from tvm import tirx

from tvm_passes.execution import inputs
from tvm_passes.execution.devices import Program
from tvm_passes.execution.tensors import Sparse
from tvm_passes.versions.choice import MOST_VERSIONS

# Multiples of every vector width but of no tile size, so that partly filled tiles run too.
_LARGER = (16, 48, 80, 272, 1040, 16400, 65552)
_MOST_BYTES = 2**27  # how much the larger sizes may add to a function's arguments


@dataclasses.dataclass(frozen=True)
class Run:
    sizes: inputs.Sizes
    skipped: int
    """How many of each kernel's versions the build skips."""


def further_runs(
    func: tirx.PrimFunc,
    done: Sequence[inputs.Sizes],
    given: inputs.Sizes,
    build: Callable[[int], Program],
) -> tuple[list[Run], list[str]]:
    """Runs for the kernels that the sizes in `done` do not launch, and the kernels still missed."""
    larger = (inputs.complete(func, given, [size]) for size in _LARGER)
    most = _bytes(func, done[0]) + _MOST_BYTES
    candidates = [*reversed(done), *(sizes for sizes in larger if _bytes(func, sizes) <= most)]
    left = dict.fromkeys(build(0).kernels)
    runs: list[Run] = []
    for skipped in range(min(len(left), MOST_VERSIONS)):
        for sizes in candidates if left else ():
            kernels = _launched(build(skipped), func, sizes)
            if left.keys() & kernels and (skipped or sizes not in done):
                runs.append(Run(sizes, skipped))
            left = dict.fromkeys(name for name in left if name not in kernels)
    return runs, list(left)


def _bytes(func: tirx.PrimFunc, sizes: inputs.Sizes) -> float:
    try:
        buffers = [x for x in inputs.placeholders(func, sizes) if isinstance(x, Sparse)]
    except ValueError:  # a shape is negative at these sizes
        return math.inf
    return sum(math.prod(x.shape) * np.dtype(x.dtype).itemsize for x in buffers)


def _launched(program: Program, func: tirx.PrimFunc, sizes: inputs.Sizes) -> set[str]:
    name = str(func.attrs["global_symbol"])
    try:
        launches = program.launches(*inputs.placeholders(func, sizes), function=name)
    except Exception:  # the host code refuses these sizes, with an error of any class
        return set()
    return {launch.kernel for launch in launches}
