"""The work directory: MetaSchedule's JSON database, and a manifest that says what it means.

docs/tuning.md specifies the format. Three things keep it whole under a kill at any moment:

- The manifest is replaced atomically, and written before anything that refers to it.
- A workload file holds nothing that the manifest does not, so it can always be written again.
- A trial is one appended line.
"""

import dataclasses
import functools
import json
import math
import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import tvm
from tvm import tirx
from tvm.s_tir import meta_schedule as ms
from tvm.target import Target

from tvm_passes.autotune import files, shapes, targets
from tvm_passes.autotune.errors import TuningError
from tvm_passes.autotune.schedules import UNTUNED, TraceJSON
from tvm_passes.autotune.tasks import Task, same_function
from tvm_passes.execution.files import write_whole
from tvm_passes.options import Options

FORMAT = 1
MANIFEST = "tvm_passes.json"
TIME, INSTRUCTIONS = "time", "instructions"
# Stock TVM opens the `database` files of a directory, and so never takes a count for a time.
_PREFIXES = {TIME: "database", INSTRUCTIONS: "estimate"}


@dataclasses.dataclass(frozen=True)
class Trial:
    trace: TraceJSON
    score: float | None
    """Seconds or instructions, or None if the trial failed."""


@dataclasses.dataclass(eq=False)
class Entry:
    """A task under the conditions of its measurements. The fields are the manifest's."""

    name: str
    measurement: str
    workload: int
    target: dict[str, Any]
    pipeline: str
    options: dict[str, bool]
    variables: list[str]
    samples: list[dict[str, Any]]
    run: int
    best: dict[str, Any] | None
    function: dict[str, Any]

    @functools.cached_property
    def task(self) -> Task:
        """The task as it was first stored. Traces name the blocks of this very function."""
        func: Any = tvm.ir.load_json(json.dumps(self.function))
        return Task(self.name, func, {tuple(s["sizes"]): s["weight"] for s in self.samples})

    @functools.cached_property
    def concrete(self) -> tvm.IRModule:
        """The workload as MetaSchedule sees it."""
        func = shapes.specialized(self.task.func, self.task.largest)
        return tvm.IRModule({"main": func.with_attr("tirx.noalias", True)})


class Manifest:
    """What a work directory holds. Reading it needs no lock and changes nothing."""

    def __init__(self, directory: Path) -> None:
        self.path = directory / MANIFEST
        self.entries = self._read() if self.path.exists() else []

    def _read(self) -> list[Entry]:
        try:
            document = json.loads(self.path.read_bytes())
            if (version := document["format"]) > FORMAT:
                raise TuningError(
                    f"{self.path} has format version {version}, and this tvm-passes reads only "
                    f"up to version {FORMAT}; upgrade tvm-passes"
                )
            names = [field.name for field in dataclasses.fields(Entry)]
            return [Entry(*(task[name] for name in names)) for task in document["tasks"]]
        except (ValueError, KeyError, TypeError) as error:
            raise TuningError(f"{self.path} is damaged: {error!r}") from None

    def write(self) -> None:
        names = [field.name for field in dataclasses.fields(Entry)]
        tasks = [{name: getattr(entry, name) for name in names} for entry in self.entries]
        write_whole(self.path, files.encode({"format": FORMAT, "tasks": tasks}))

    def matching(self, func: tirx.PrimFunc, target: Target, measurement: str) -> list[Entry]:
        key = (measurement, targets.identity(target))
        entries = [entry for entry in self.entries if (entry.measurement, entry.target) == key]
        return [entry for entry in entries if same_function(entry.task.func, func)]

    def winner(self, func: tirx.PrimFunc, target: Target, measurement: str) -> Entry | None:
        """Of the entries for `func` that have a checked best, the one that was run last."""
        entries = [entry for entry in self.matching(func, target, measurement) if entry.best]
        return max(entries, key=lambda entry: entry.run, default=None)


def read_manifest(work_dir: str | os.PathLike[str]) -> Manifest:
    if not Path(work_dir, MANIFEST).is_file():
        raise ValueError(f"{work_dir} is not a tuning directory: it has no {MANIFEST}")
    return Manifest(Path(work_dir))


class Store:
    """One run's access to the records of one kind of measurement. Use `opened`."""

    def __init__(self, directory: Path, measurement: str) -> None:
        self.directory, self._measurement = directory, measurement
        self._workloads = directory / f"{_PREFIXES[measurement]}_workload.json"
        self._records = directory / f"{_PREFIXES[measurement]}_tuning_record.json"
        self._manifest = Manifest(directory)
        self._run = 1 + max((entry.run for entry in self._manifest.entries), default=0)
        self._entries = [e for e in self._manifest.entries if e.measurement == measurement]
        self._trials: dict[Entry, list[Trial]] = {entry: [] for entry in self._entries}
        self._recover()

    def _recover(self) -> None:
        workloads = files.recover_lines(self._workloads, _is_workload)
        if len(workloads) > len(self._entries):
            raise _foreign(self._workloads)
        if len(workloads) < len(self._entries):
            write_whole(self._workloads, b"".join(map(_workload_line, self._entries)))
        is_record = functools.partial(_is_record, workloads=len(self._entries))
        for index, (trace, scores, target, _) in files.recover_lines(self._records, is_record):
            if target == (entry := self._entries[index]).target:
                self._trials[entry].append(Trial(trace, scores[0] if scores else None))

    def enter(self, task: Task, target: Target, pipeline: str, options: Options) -> Entry:
        """The entry for a task under these conditions, which is added if it is new."""
        defaults = dataclasses.asdict(Options())
        changed = {k: v for k, v in dataclasses.asdict(options).items() if v != defaults[k]}
        samples = [{"sizes": list(p), "weight": weight} for p, weight in task.samples.items()]
        for entry in self._manifest.matching(task.func, target, self._measurement):
            if (entry.pipeline, entry.options, entry.samples) == (pipeline, changed, samples):
                entry.run = self._run
                self._manifest.write()
                return entry
        entry = Entry(
            name=task.name,
            measurement=self._measurement,
            workload=len(self._entries),
            target=targets.identity(target),
            pipeline=pipeline,
            options=changed,
            variables=[var.name for var in shapes.variables(task.func)],
            samples=samples,
            run=self._run,
            best=None,
            function=json.loads(tvm.ir.save_json(task.func)),
        )
        line = _workload_line(entry)
        self._entries.append(entry)
        self._trials[entry] = []
        self._manifest.entries.append(entry)
        self._manifest.write()
        files.append(self._workloads, line)
        return entry

    def trials(self, entry: Entry) -> list[Trial]:
        return self._trials[entry]

    def untuned_score(self, entry: Entry) -> float | None:
        return next((t.score for t in self._trials[entry] if t.trace == UNTUNED), None)

    def add(self, entry: Entry, trial: Trial) -> None:
        """Store a trial. One that `improves` must have had its output checked."""
        if improves(entry, trial.score):
            entry.best = {"trace": trial.trace, "score": trial.score}
            self._manifest.write()
        params = entry.concrete["main"].params
        arguments = [["TENSOR", str(p.dtype), [int(n) for n in p.shape]] for p in params]
        scores = [] if trial.score is None else [float(trial.score)]
        record = [entry.workload, [trial.trace, scores, entry.target, arguments]]
        files.append(self._records, files.encode(record))
        self._trials[entry].append(trial)


def improves(entry: Entry, score: float | None) -> bool:
    return score is not None and (entry.best is None or score < entry.best["score"])


@contextmanager
def opened(work_dir: str | os.PathLike[str], measurement: str) -> Iterator[Store]:
    """Create or reopen a work directory, as its only writer."""
    directory = Path(work_dir).absolute()
    if directory.exists() and not directory.is_dir():
        raise ValueError(f"the work directory {directory} is a file")
    if not Manifest(directory).path.exists():  # either refusal leaves the directory untouched
        for prefix in _PREFIXES.values():
            for path in directory.glob(f"{prefix}_*.json"):
                if path.stat().st_size:
                    raise _foreign(path)
    directory.mkdir(parents=True, exist_ok=True)
    with files.sole_writer(directory):
        yield Store(directory, measurement)


def _foreign(path: Path) -> TuningError:
    return TuningError(
        f"{path} holds records that {MANIFEST} does not describe, so something else wrote to it; "
        "use another work directory"
    )


def _workload_line(entry: Entry) -> bytes:
    return files.encode(ms.database.Workload(entry.concrete).as_json())


def _is_workload(value: Any) -> bool:
    match value:
        case [str(), str()]:
            return True
    return False


def _is_record(value: Any, workloads: int) -> bool:
    match value:
        case [int(index), [[list(), list()], [] | [float()] as scores, dict(), list()]]:
            return 0 <= index < workloads and all(0 <= score < math.inf for score in scores)
    return False
