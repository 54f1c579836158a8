"""Keeps TVM's simplifier, and the compilers after it, from treating data as they treat indices.

`hide` puts data behind identity calls for the length of the build. `legalize` takes them away at
the very end, and spells out what C and LLVM leave undefined. `constants`, `shifts` and `bounds`
prepare the ground. The passes share one name, so that they are switched off together.
"""

import functools

from tvm import tirx
from tvm.ir.transform import Pass

from tvm_passes.core.facts import Facts
from tvm_passes.core.passes import Transform, function_pass
from tvm_passes.shield.bounds import pin_loop_bounds
from tvm_passes.shield.constants import fold_integer_constants
from tvm_passes.shield.hide import hide_data
from tvm_passes.shield.legalize import legalize_data
from tvm_passes.shield.shifts import bound_shift_counts
from tvm_passes.splice import Step

_HOSTS = ("llvm", "c", "cuda_host")


def _prepare(func: tirx.PrimFunc, facts: Facts) -> tirx.PrimFunc:
    return pin_loop_bounds(bound_shift_counts(fold_integer_constants(func)), facts)


def _early(transform: Transform) -> Pass:
    return function_pass("ProtectData", "protect_data", transform)


def _last(*targets: str) -> Pass:
    return function_pass(
        "ProtectData", "protect_data", legalize_data, targets=targets, required=True
    )


STEPS: list[Step] = [
    Step(functools.partial(_early, _prepare), "before", "s_tir.CanonicalizeLoop"),
    # No sooner, because that pass recognises a reduction by the form of its update.
    Step(functools.partial(_early, hide_data), "after", "s_tir.LowerCrossThreadReduction"),
    Step(functools.partial(_last, *_HOSTS), "after", "tirx.LowerIntrin", "host"),
    Step(functools.partial(_last, "cuda"), "after", "tirx.LowerIntrin", "device"),
]
