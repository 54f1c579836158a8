"""Build every variant of the cases, on all cores."""

import dataclasses
import functools
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, nullcontext
from pathlib import Path

import tvm
from tvm.runtime import Executable
from tvm.target import Target

from benchmarks import pytorch, variants
from benchmarks.cases import Case
from benchmarks.deadline import Deadline
from benchmarks.models import MODELS
from tvm_passes.cli import common
from tvm_passes.execution import inputs, modules, toolchain
from tvm_passes.execution.build import OURS, STOCK, build, cuda_source, source_only
from tvm_passes.execution.devices import Program
from tvm_passes.execution.errors import cause
from tvm_passes.execution.pool import Pool, TimedOut
from tvm_passes.options import Options

Recipe = Callable[[tvm.IRModule, Mapping[str, inputs.Sizes], Target], Executable]

_FUNCTIONS_PER_LIBRARY = 6
_TIMEOUT_SECONDS = 1800


def _force32(mod: tvm.IRModule, sizes: Mapping[str, inputs.Sizes], target: Target) -> Executable:
    changed = {name: variants.force32(mod[name], target) for name in sizes}
    return build(tvm.IRModule(changed), target, STOCK)


def _constant(mod: tvm.IRModule, sizes: Mapping[str, inputs.Sizes], target: Target) -> Executable:
    changed = {name: variants.constant(mod[name], sizes[name]) for name in sizes}
    return build(tvm.IRModule(changed), target, STOCK)


def ours(options: Options) -> Recipe:
    return lambda mod, _, target: build(mod, target, OURS, options)


RECIPES: dict[str, Recipe] = {
    "stock": lambda mod, _, target: build(mod, target, STOCK),
    "force32": _force32,
    "constant": _constant,
    "ours": ours(Options()),
}
_ONLY_FOR_KERNELS = ("force32", "constant")


@dataclasses.dataclass
class Built:
    """The builds of one case."""

    programs: dict[str, Program] = dataclasses.field(default_factory=dict)
    errors: dict[str, str] = dataclasses.field(default_factory=dict)
    """Why a build is missing."""
    late: list[str] = dataclasses.field(default_factory=list)
    """The builds that the deadline cut off."""


def _shares(cases: Sequence[Case], label: str) -> Iterator[list[Case]]:
    """The cases that one library serves, for each library of the build `label`."""
    groups: dict[object, list[Case]] = defaultdict(list)
    for case in cases:
        if label == pytorch.COMPILED:
            if case.workload.has_twins:
                groups[case.source, case.dtype, case.function].append(case)
        elif not (case.workload.is_graph and label in _ONLY_FOR_KERNELS):
            part = list(case.workload.functions).index(case.function) // _FUNCTIONS_PER_LIBRARY
            groups[case.source, case.dtype, part, label == "constant" and case.scale].append(case)
    yield from groups.values()


def _export(recipe: Recipe, cases: Sequence[Case], library: Path) -> str:
    """Build and export one library, and return its CUDA source."""
    sizes, first = {case.function: case.sizes for case in cases}, cases[0]
    with nullcontext() if first.device.name == "gpu" else source_only():
        executable = recipe(modules.only(first.workload.mod, sizes), sizes, first.device.target)
    executable.export_library(str(library))
    return cuda_source(executable)


def build_all(
    cases: Sequence[Case],
    recipes: Mapping[str, Recipe],
    with_torch_compile: bool,
    folder: Path,
    processes: int,
    deadline: Deadline,
) -> dict[Case, Built]:
    """Build all cases. Models take longest, so they start first, and the rest keep their order.

    `torch.compile` leaves its work in its own cache.
    """
    labels = [*recipes, *[pytorch.COMPILED] * with_torch_compile]
    jobs = [(label, served) for label in labels for served in _shares(cases, label)]
    jobs.sort(key=lambda job: (job[1][0].source not in MODELS, cases.index(job[1][0])))
    found = {case: Built() for case in cases}

    def work(number: int) -> tuple[Path, str]:
        (label, served), library = jobs[number], folder / str(number) / "library.so"
        pool = for_torch if label == pytorch.COMPILED else for_tvm
        call = functools.partial(pool.call, deadline.allowance(_TIMEOUT_SECONDS))
        try:
            if label == pytorch.COMPILED:
                call(pytorch.compile_ahead, served)
                return library, ""
            library.parent.mkdir()
            return library, call(_export, recipes[label], served, library)
        except TimedOut:
            deadline.check()
            raise

    # The two kinds of build get separate processes, so that each imports either PyTorch or TVM's
    # tensor intrinsics, which are both slow to import.
    for_tvm, for_torch = Pool(toolchain.gpu_present), Pool(toolchain.gpu_present)
    with ThreadPoolExecutor(processes) as threads, closing(for_tvm), closing(for_torch):
        futures = [threads.submit(work, number) for number in range(len(jobs))]
        for (label, served), future in common.progress(
            list(zip(jobs, futures, strict=True)), "building"
        ):
            error = future.exception()
            for case in served:
                if isinstance(error, TimeoutError):
                    found[case].late.append(label)
                elif error is not None:
                    found[case].errors[label] = f"the {label} build failed: {cause(error)}"
                elif label in recipes:
                    library, source = future.result()
                    program = Program(case.device, library, case.function, False, source)
                    found[case].programs[label] = program
    return found
