"""Use the schedules of a work directory in a later build."""

import dataclasses
import os
import warnings

import tvm
from tvm import tirx

from tvm_passes.autotune import schedules, store, targets, tasks
from tvm_passes.execution import modules
from tvm_passes.ir.marks import TUNED
from tvm_passes.pipeline.schedule_passes import schedule_deferred

_OPAQUE = 8  # Relax's OpPatternKind for a kernel that must not be fused


@dataclasses.dataclass(frozen=True)
class Applied:
    """A module that is ready for `tvm.compile`, and the names of its kernels."""

    mod: tvm.IRModule
    tuned: tuple[str, ...]
    missing: tuple[str, ...]
    """These had no record, and keep the untuned schedule."""
    estimate: bool
    """Whether the schedules were chosen by instruction count, and not by time."""


def apply(
    mod: tasks.Tunable,
    target: targets.TargetLike,
    work_dir: str | os.PathLike[str],
    *,
    estimate: bool = False,
) -> Applied:
    """Give each kernel its best checked schedule for `target`, and warn of those that have none.

    Only timed records are used, or with `estimate` only those scored by instruction count.
    """
    manifest, target = store.read_manifest(work_dir), targets.resolve(target)
    measurement = store.INSTRUCTIONS if estimate else store.TIME
    mod = tasks.as_module(mod, target).clone()
    tuned, missing = [], []
    for name, func in tasks.kernels(mod).items():
        if tasks.why_not_tunable(func):
            continue
        if (entry := manifest.winner(func, target, measurement)) and entry.best:
            scheduled = schedules.scheduled(entry.task.func, entry.best["trace"], target)
            tuned.append(name)
        else:
            scheduled = modules.scheduled(tasks.canonical(func), target)
            missing.append(name)
        with target:
            scheduled = schedule_deferred()(tvm.IRModule({name: scheduled}))[name]
        mod[name] = _in_place_of(func, scheduled)
    if modules.is_model(mod):  # the build fuses again, and would make kernels that have no record
        for var, func in mod.functions_items():
            if isinstance(func, tirx.PrimFunc):
                mod[var] = func.with_attr("op_pattern", _OPAQUE)
    if missing:
        kind = "estimated" if estimate else "timed"
        names = ", ".join(missing)
        warnings.warn(f"{work_dir} has no {kind} record for this target of: {names}", stacklevel=2)
    if estimate and tuned:
        warnings.warn("these schedules rest on an estimate, and were never timed", stacklevel=2)
    return Applied(mod, tuple(tuned), tuple(missing), estimate)


def _in_place_of(original: tirx.PrimFunc, scheduled: tirx.PrimFunc) -> tirx.PrimFunc:
    """`scheduled` with the attributes of `original`, and variables that nothing else shares."""
    func = tasks.deep_copy(tirx.PrimFunc(scheduled.params, scheduled.body, scheduled.ret_type))
    tuned = {TUNED: True} if TUNED in scheduled.attrs else {}
    return func.with_attrs({**dict(original.attrs), "tirx.is_scheduled": True, **tuned})
