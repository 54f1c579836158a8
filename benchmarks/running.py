"""The steps of the speed benchmark: build, then time and estimate, and save at each result."""

import dataclasses
import tempfile
from collections.abc import Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing
from pathlib import Path
from typing import Any

from benchmarks import estimates, libraries, pytorch, trial
from benchmarks.cases import Case
from benchmarks.deadline import Deadline
from benchmarks.results import Results
from tvm_passes.cli import common
from tvm_passes.execution import toolchain
from tvm_passes.execution.devices import Device
from tvm_passes.execution.errors import cause
from tvm_passes.execution.pool import Pool, TrialFailed
from tvm_passes.execution.profiler import Card

_SHARE_FOR_BUILDS = 0.7  # of the time to the deadline, at most
_IMPORT_SECONDS = 300
_CASE_SECONDS = {"gpu": 90, "llvm": 1800}


@dataclasses.dataclass(frozen=True)
class Plan:
    cases: Sequence[Case]
    recipes: Mapping[str, libraries.Recipe]
    others: Sequence[str]
    """The columns that are not built by TVM, such as PyTorch's."""
    card: Card | None
    """The card to estimate times for, or None for no estimates."""
    rounds: int
    jobs: int
    deadline: Deadline

    def build(self, folder: str, with_torch_compile: bool) -> dict[Case, libraries.Built]:
        until = Deadline(self.deadline.left * _SHARE_FOR_BUILDS)
        return libraries.build_all(
            self.cases, self.recipes, with_torch_compile, Path(folder), self.jobs, until
        )


def time_case(
    pool: Pool, case: Case, built: libraries.Built, others: list[str], rounds: int, until: Deadline
) -> dict[str, Any]:
    """One case's entry. After a crash or a hang it is tried again, without the column to blame."""
    programs, errors = dict(built.programs), dict(built.errors)
    if "stock" in built.late:
        raise TimeoutError("no time was left to build it")
    others = [name for name in others if name not in built.late]
    if not case.workload.has_twins:
        others = [name for name in others if name not in pytorch.COLUMNS]
    found: dict[str, Any] = {"seconds": {}, "errors": {}}
    with tempfile.NamedTemporaryFile() as file:
        trying = Path(file.name)
        while "stock" not in errors:
            programs = {name: p for name, p in programs.items() if name not in errors}
            others = [name for name in others if name not in errors]
            limit = until.allowance(_CASE_SECONDS[case.device.name])
            try:
                found = pool.call(limit, trial.measure, case, programs, others, rounds, trying)
                break
            except TrialFailed as error:
                until.check()  # a case that the deadline cut short has not failed
                # If the failure came while all columns were timed together, drop torch.compile
                # first, and then PyTorch.
                suspects = [name for name in reversed(pytorch.COLUMNS) if name in others]
                blamed = trying.read_text() or next(iter(suspects), "stock")
                doing = blamed if trying.read_text() else f"timing, so {blamed} was left out"
                errors[blamed] = f"{doing}: {cause(error)}"
    return case.described() | found | {"errors": errors | found["errors"]}


def _prepare(pool: Pool, results: Results, plan: Plan) -> list[str]:
    """Start the process that does the timing, and return those of `plan.others` that it can run."""
    columns, device = plan.others, plan.cases[0].device
    if set(columns) & set(pytorch.COLUMNS):
        try:
            if not pytorch.installed():
                raise TrialFailed("it is not installed")
            limit = plan.deadline.allowance(_IMPORT_SECONDS)
            results.set("torch", pool.call(limit, pytorch.version, device))
        except (TrialFailed, TimeoutError) as error:
            results.add("skipped", f"PyTorch: {cause(error)}")
            return [name for name in columns if name not in pytorch.COLUMNS]
    return list(columns)


def _time_copy(pool: Pool, results: Results, device: Device, rounds: int) -> None:
    try:
        bandwidth = pool.call(_CASE_SECONDS[device.name], trial.copy_bandwidth, device, rounds)
        results.set("copy_bytes_per_second", bandwidth)
    except TrialFailed as error:
        results.add("failures", f"the copy: {cause(error)}")


def measure(plan: Plan, results: Results) -> None:
    device, rows = plan.cases[0].device, {}
    with ExitStack() as stack:
        folder = stack.enter_context(tempfile.TemporaryDirectory())
        pool = stack.enter_context(closing(Pool(toolchain.gpu_present)))
        with ThreadPoolExecutor(1) as thread:
            prepared = thread.submit(_prepare, pool, results, plan)
            built = plan.build(folder, pytorch.COMPILED in plan.others and pytorch.installed())
        if pytorch.COMPILED not in (others := prepared.result()):
            for one in built.values():
                one.errors.pop(pytorch.COMPILED, None)
        # This can run during the timing, since a graph's replay does not wait for the CPU.
        if plan.card:
            estimating = estimates.started(built, plan.card, -(-plan.jobs // 2), plan.deadline)
            estimated = stack.enter_context(estimating)
        _time_copy(pool, results, device, plan.rounds)
        for case in common.progress(plan.cases, "timing"):
            try:
                row = time_case(pool, case, built[case], others, plan.rounds, plan.deadline)
            except TimeoutError as error:
                results.add("skipped", f"{case}: {error}")
                continue
            if row["seconds"]:
                results.add("kernels", rows.setdefault(case, row))
            results.add("skipped", *(f"{case}: no time to build {b}" for b in built[case].late))
            results.add("failures", *(f"{case}: {error}" for error in row["errors"].values()))
        for case, row in rows.items() if plan.card else ():
            row.update(estimated(case))
            results.save()


def estimate(plan: Plan, results: Results) -> None:
    assert plan.card
    with tempfile.TemporaryDirectory() as folder:
        built = plan.build(folder, with_torch_compile=False)
        with estimates.started(built, plan.card, plan.jobs, plan.deadline) as estimated:
            for case in common.progress(plan.cases, "estimating"):
                errors = built[case].errors
                row = case.described() | {"seconds": {}, "errors": errors} | estimated(case)
                if row["estimates"]:
                    results.add("kernels", row)
                reasons = [
                    *errors.values(),
                    *(f"{b}: {e}" for b, e in row["not_estimated"].items()),
                ]
                results.add("skipped", *(f"{case}: no time to build {b}" for b in built[case].late))
                results.add("failures", *(f"{case}: {reason}" for reason in reasons))
