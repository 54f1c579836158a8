"""What a worker process does with a candidate: build it, time or count it, and check its output."""

import dataclasses
import math
import statistics
from collections.abc import Sequence
from contextlib import ExitStack, nullcontext
from pathlib import Path
from typing import Any

import ml_dtypes
import numpy as np
import tvm
from tvm import tirx
from tvm.s_tir.meta_schedule.runner import EvaluatorConfig
from tvm.s_tir.meta_schedule.runner.utils import run_evaluator_common
from tvm.support.tar import tar
from tvm.target import Target

from tvm_passes.autotune import shapes
from tvm_passes.autotune.schedules import TraceJSON, scheduled
from tvm_passes.autotune.shapes import Point
from tvm_passes.autotune.tasks import Task
from tvm_passes.execution import build as building
from tvm_passes.execution import emulator, inputs, sass, tensors, timing
from tvm_passes.execution.devices import Device, Program
from tvm_passes.options import Options
from tvm_passes.tools import compare

_EVALUATOR = EvaluatorConfig(number=1, repeat=3, min_repeat_ms=20)
_GPU_SAMPLES = 7


@dataclasses.dataclass(frozen=True)
class Recipe:
    """All that decides a candidate's code."""

    func: tirx.PrimFunc
    trace: TraceJSON
    target: Target
    pipeline: str
    options: Options


def build(recipe: Recipe, library: Path, for_local_gpu: bool) -> None:
    """Write the library, which for an RPC server is an archive that it links itself."""
    func = scheduled(recipe.func, recipe.trace, recipe.target)
    with nullcontext() if for_local_gpu else building.source_only():
        executable = building.build(func, recipe.target, recipe.pipeline, recipe.options)
    executable.export_library(str(library), fcompile=tar if library.suffix == ".tar" else None)
    if not for_local_gpu and (source := building.cuda_source(executable)):
        library.with_suffix(".cu").write_text(source)


class Site:
    """Where libraries run: by default, this machine's CPU or GPU."""

    def __init__(self, kind: str) -> None:
        self.kind = kind

    @property
    def device(self) -> Any:
        return tvm.cuda() if self.kind == "cuda" else tvm.cpu()

    @property
    def in_host_memory(self) -> bool:
        return self.kind != "cuda"

    def load(self, library: Path) -> Any:
        return tvm.runtime.load_module(str(library))

    def seconds(self, module: Any, args: Sequence[Any]) -> float:
        """The time for one call of a loaded library."""
        if self.kind == "cuda":
            return gpu_seconds(module["main"], *args)
        return self.evaluated(module, args)

    def evaluated(self, module: Any, args: Sequence[Any]) -> float:
        """By TVM's own timer, which calls back to back on one set of buffers."""
        return statistics.median(run_evaluator_common(module, self.device, _EVALUATOR, [args]))

    def release(self) -> None:
        pass


def gpu_seconds(function: Any, *args: Any) -> float:
    """The time for one call on this machine's GPU, measured as `bench` does."""
    calls = timing.bound(function, timing.rotation(args, tvm.cuda()))
    return timing.measure({"candidate": calls}, tvm.cuda(), _GPU_SAMPLES)["candidate"].median


class Emulator(Site):
    """Generated CUDA on the CPU. It gives values, and no times."""

    in_host_memory = True

    def load(self, library: Path, kernels: bool = True) -> Any:
        return Program(Device("emulator"), library, "main", False, "").load(kernels)


def _arguments(func: tirx.PrimFunc, point: Point, arrays: Sequence[Any]) -> list[Any]:
    scalars, remaining = shapes.sizes_at(func, point), iter(arrays)
    return [scalars[param] if param in scalars else next(remaining) for param in func.params]


def _random_arrays(func: tirx.PrimFunc, point: Point) -> list[np.ndarray]:
    return inputs.generate(shapes.specialized(func, point), {})


def times(site: Site, task: Task, libraries: Sequence[Path], rounds: int) -> list[list[float]]:
    """For each library and round, the weighted mean time over the samples. They take turns."""
    modules = [site.load(library) for library in libraries]
    seconds = [[0.0] * rounds for _ in libraries]
    for point, weight in task.samples.items():
        placed = [tvm.runtime.tensor(a, site.device) for a in _random_arrays(task.func, point)]
        args = _arguments(task.func, point, placed)
        for turn in range(rounds):
            for index in np.roll(range(len(modules)), turn):
                seconds[index][turn] += weight * site.seconds(modules[index], args)
    return seconds


def instructions(site: Emulator, task: Task, library: Path, arch: str) -> float:
    """The weighted mean, over the samples, of the static instructions in the launched kernels."""
    kernels = sass.kernels(library.with_suffix(".cu").read_text(), arch)
    main, total = site.load(library, kernels=False)["main"], 0.0
    for point, weight in task.samples.items():
        buffers = shapes.specialized(task.func, point).params
        with ExitStack() as stack, emulator.recording() as launches:
            layouts = [([int(n) for n in b.shape], str(b.dtype), site.device) for b in buffers]
            placed = [stack.enter_context(tensors.fenced(*layout)) for layout in layouts]
            main(*_arguments(task.func, point, placed))
        total += weight * sum(kernels[launch.kernel].instructions for launch in launches)
    return total


def check(site: Site, task: Task, points: Sequence[Point], untuned: Path, library: Path) -> None:
    """Raise ValueError unless both libraries leave the same values in every buffer."""
    functions = [site.load(path)["main"] for path in (untuned, library)]
    for point in points:
        arrays = _random_arrays(task.func, point)
        expected, actual = (_outputs(site, f, task.func, point, arrays) for f in functions)
        names = [param.name for param in task.func.params if tirx.is_buffer_var(param)]
        for name, a, b in zip(names, expected, actual, strict=True):
            for wrong in compare.differences([a], [b], _ulps(a)):
                raise ValueError(
                    f"wrong output: {name}{list(wrong.index)} of shape {list(a.shape)} is "
                    f"{wrong.actual}, and {wrong.expected} in the untuned build"
                )


def _ulps(array: np.ndarray) -> float:
    """A schedule may reorder a sum, so floats need agree only in half of their digits."""
    return 2 / math.sqrt(ml_dtypes.finfo(array.dtype).eps) if compare.is_float(array) else 0


def _outputs(
    site: Site, function: Any, func: tirx.PrimFunc, point: Point, arrays: list[np.ndarray]
) -> list[np.ndarray]:
    with ExitStack() as stack:
        placed = []
        for array in arrays:
            layout = array.shape, str(array.dtype), site.device
            fence = site.in_host_memory
            tensor = stack.enter_context(tensors.fenced(*layout)) if fence else None
            placed.append(
                (tvm.runtime.empty(*layout) if tensor is None else tensor).copyfrom(array)
            )
        function(*_arguments(func, point, placed))
        site.device.sync()
        return [tensor.numpy() for tensor in placed]
