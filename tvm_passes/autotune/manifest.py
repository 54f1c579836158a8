"""tvm_passes.json: what a work directory's records mean, and the best schedules among them.

docs/tuning.md specifies the format.
"""

import dataclasses
import functools
import json
import os
from collections.abc import Iterable
from pathlib import Path
from typing import Any, Self

import tvm
from tvm import tirx
from tvm.target import Target

from tvm_passes.autotune import files, targets
from tvm_passes.autotune.errors import TuningError
from tvm_passes.autotune.schedules import TraceJSON
from tvm_passes.autotune.shapes import Point
from tvm_passes.autotune.tasks import Task, same_function
from tvm_passes.execution.files import write_whole

FORMAT = 2
NAME = "tvm_passes.json"
# The kinds of measurement. Only format 1 wrote instruction counts.
TIME, ESTIMATE, INSTRUCTIONS = "time", "estimate", "instructions"

# What a task must hold: a type, a table of fields, or in brackets the form of a list's items.
_NUMBER = int | float
_TASK: dict[str, Any] = {
    "name": str,
    "measurement": str,
    "workload": int,
    "target": {"kind": str},
    "pipeline": str,
    "options": dict,
    "variables": [str],
    "samples": [{"sizes": [int], "weight": _NUMBER}],
    "run": int,
    "best": dict | None,
    "function": {"root_index": int, "nodes": list},
}
_BEST: dict[str, Any] = {"trace": [list], "score": _NUMBER}
_SERVED: dict[str, Any] = {"samples": [{"trace": [list], "time": _NUMBER, "untuned": _NUMBER}]}


@dataclasses.dataclass(frozen=True)
class Best:
    """The schedules that won, and their weighted mean time. Each list has an item for a sample."""

    score: float
    traces: list[TraceJSON]
    times: list[float] = dataclasses.field(default_factory=list)
    untuned: list[float] = dataclasses.field(default_factory=list)
    """The default's times, measured beside `times`. Format 1 has neither list."""

    @classmethod
    def from_json(cls, stored: dict[str, Any], samples: int) -> Self:
        if "samples" not in stored:
            return cls(stored["score"], [stored["trace"]] * samples)
        names = "trace", "time", "untuned"
        return cls(stored["score"], *([one[name] for one in stored["samples"]] for name in names))

    def as_json(self) -> dict[str, Any]:
        stored = {"trace": self.traces[-1], "score": self.score}
        rows = zip(self.traces, self.times, self.untuned, strict=False)
        samples = [{"trace": trace, "time": time, "untuned": old} for trace, time, old in rows]
        return stored | {"samples": samples} if samples else stored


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
    best: Best | None
    function: dict[str, Any]

    @functools.cached_property
    def task(self) -> Task:
        """The task as it was first stored. Traces name the blocks of this very function."""
        func: Any = tvm.ir.load_json(json.dumps(self.function))
        return Task(self.name, func, {tuple(s["sizes"]): s["weight"] for s in self.samples})

    @functools.cached_property
    def concrete(self) -> tvm.IRModule:
        """Its line in the workload file."""
        return self.task.concrete(self.task.largest)

    @property
    def traces(self) -> dict[Point, TraceJSON]:
        """The best schedule for each sample. Empty if there is none yet."""
        return dict(zip(self.task.samples, self.best.traces, strict=True)) if self.best else {}


class Manifest:
    """What a work directory holds. Reading it needs no lock and changes nothing."""

    def __init__(self, directory: Path) -> None:
        self.path = directory / NAME
        try:
            self.entries = self._read() if self.path.exists() else []
        except ValueError as error:
            raise TuningError(f"{self.path} is damaged: {error}") from None

    @classmethod
    def of(cls, work_dir: str | os.PathLike[str]) -> Self:
        """That of a directory which must have one."""
        if not Path(work_dir, NAME).is_file():
            raise ValueError(f"{work_dir} is not a tuning directory: it has no {NAME}")
        return cls(Path(work_dir))

    def _read(self) -> list[Entry]:
        document = json.loads(self.path.read_bytes())
        _check(document, {"format": int}, "")
        if document["format"] > FORMAT:
            raise TuningError(
                f"{self.path} has format version {document['format']}, and this tvm-passes reads "
                f"only up to version {FORMAT}; upgrade tvm-passes"
            )
        _check(document, {"tasks": [_TASK]}, "")
        return [_entry(task, f"tasks[{number}]") for number, task in enumerate(document["tasks"])]

    def write(self) -> None:
        tasks = [
            {name: getattr(entry, name) for name in _TASK}
            | {"best": entry.best and entry.best.as_json()}
            for entry in self.entries
        ]
        write_whole(self.path, files.encode({"format": FORMAT, "tasks": tasks}))

    def for_target(self, target: Target) -> list[Entry]:
        """The entries that serve `target`, however they spell it."""
        identity = targets.identity(target)
        return [
            entry
            for entry in self.entries
            if entry.target == identity or targets.is_spelling_of(entry.target, target)
        ]

    def _serving(self, func: tirx.PrimFunc, target: Target, measurement: str) -> list[Entry]:
        entries = [entry for entry in self.for_target(target) if entry.measurement == measurement]
        return [entry for entry in entries if same_function(entry.task.func, func)]

    def matching(self, func: tirx.PrimFunc, target: Target, measurement: str) -> list[Entry]:
        """The entries of `func` for this very target."""
        identity = targets.identity(target)
        return [e for e in self._serving(func, target, measurement) if e.target == identity]

    def winner(self, func: tirx.PrimFunc, target: Target, estimate: bool) -> Entry | None:
        """Of the entries for `func` that have a best, the one that was run last.

        Those for this very target go before those for another spelling of it. An instruction
        count serves as an estimate only where there is no estimated time.
        """
        for measurement in (ESTIMATE, INSTRUCTIONS) if estimate else (TIME,):
            for find in (self.matching, self._serving):
                if entry := latest(find(func, target, measurement)):
                    return entry
        return None


def latest(entries: Iterable[Entry]) -> Entry | None:
    return max((entry for entry in entries if entry.best), key=lambda e: e.run, default=None)


def _entry(task: dict[str, Any], where: str) -> Entry:
    fields = {name: task[name] for name in _TASK}
    points = {tuple(sample["sizes"]) for sample in task["samples"]}
    if len(points) < len(task["samples"]) or set(map(len, points)) != {len(task["variables"])}:
        raise ValueError(
            f"the field {where}.samples must hold different samples, with a size for each variable"
        )
    if (stored := task["best"]) is not None:
        _check(stored, _BEST | (_SERVED if "samples" in stored else {}), f"{where}.best")
        fields["best"] = best = Best.from_json(stored, len(task["samples"]))
        if len(best.traces) != len(task["samples"]):
            raise ValueError(f"the field {where}.best.samples must have an item for each sample")
        if any(len(trace) != 2 for trace in best.traces):
            raise ValueError(f"a trace in {where}.best lacks its instructions or its decisions")
    return Entry(**fields)


def _check(value: Any, form: Any, where: str) -> None:
    """Raise a ValueError that names the first field which is missing or has another type."""
    if not isinstance(value, type(form) if isinstance(form, dict | list) else form):
        raise ValueError(f"{f'the field {where}' if where else 'it'} has the wrong type")
    if isinstance(form, list):
        for number, item in enumerate(value):
            _check(item, form[0], f"{where}[{number}]")
    for name in form if isinstance(form, dict) else ():
        field = f"{where}.{name}".removeprefix(".")
        if name not in value:
            raise ValueError(f"the field {field} is missing")
        _check(value[name], form[name], field)
