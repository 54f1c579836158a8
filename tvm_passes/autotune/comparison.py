"""Measure several builds of the same kernels against each other."""

import dataclasses
import os
import tempfile
from collections.abc import Mapping, Sequence
from contextlib import closing
from pathlib import Path

from tvm_passes.autotune import runners, tasks
from tvm_passes.autotune.errors import TuningError
from tvm_passes.autotune.jobs import Recipe
from tvm_passes.autotune.manifest import ESTIMATE, Manifest
from tvm_passes.autotune.schedules import UNTUNED
from tvm_passes.autotune.targets import TargetLike
from tvm_passes.autotune.tuner import pipeline_and_options
from tvm_passes.execution.devices import Program
from tvm_passes.execution.pool import TrialFailed
from tvm_passes.options import Options


@dataclasses.dataclass(frozen=True, kw_only=True)
class Build:
    """Stock or through the passes; untuned, or with the schedules of a work directory."""

    stock: bool = False
    options: Options | None = None
    work_dir: str | os.PathLike[str] | None = None


def compare(
    mod: tasks.Tunable,
    target: TargetLike,
    builds: Mapping[str, Build],
    *,
    shapes: tasks.Shapes = (),
    functions: Sequence[str] | None = None,
    runner: runners.RunnerLike = "local",
    rounds: int = 5,
    timeout: float = 60,
) -> dict[str, dict[str, list[float]]]:
    """The score of each function, in each build, in each round. The builds take turns.

    Each build's output is first checked against the first build's. The other arguments are
    those of `tune`.
    """
    if not builds or type(rounds) is not int or rounds < 1:
        raise ValueError("a comparison needs at least one build and one round")
    scores = {}
    with (
        tempfile.TemporaryDirectory(prefix="tvm-passes-") as scratch,
        closing(runners.create(runner, target, timeout)) as scorer,
    ):
        scorer.start(Path(scratch, "libraries"))
        found, _ = tasks.extract(tasks.as_module(mod, scorer.target), shapes, functions)
        for task in found:
            programs: list[Program] = []
            built = scorer.build_all([_recipe(task, build, scorer) for build in builds.values()])
            try:
                for label, program in zip(builds, built, strict=True):
                    doing = f"{task.name}, {label}"
                    if isinstance(program, TrialFailed):
                        raise program
                    if programs:
                        scorer.check(task, programs[0], program)
                    programs.append(program)
                doing = task.name
                measured = [scorer.times(task, programs, 3) for _ in range(rounds)]
            except TrialFailed as failure:
                raise TuningError(f"{doing}: {failure}") from None
            scores[task.name] = {
                label: [task.mean([time.median for time in times[k]]) for times in measured]
                for k, label in enumerate(builds)
            }
    return scores


def _recipe(task: tasks.Task, build: Build, runner: runners.Runner) -> Recipe:
    func, traces = task.func, dict.fromkeys(task.samples, UNTUNED)
    if build.work_dir is not None:
        estimate = runner.measurement == ESTIMATE
        if (entry := Manifest.of(build.work_dir).winner(func, runner.target, estimate)) is None:
            raise TuningError(f"{build.work_dir} has no record of {task.name} for this target")
        func, traces = entry.task.func, entry.traces
    return Recipe(func, traces, runner.target, *pipeline_and_options(build.stock, build.options))
