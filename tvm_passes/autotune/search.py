"""MetaSchedule's evolutionary search and xgboost model, asked for one batch at a time.

MetaSchedule's own loop stores a batch only once all of it has run, stores failures as times and
restarts its budget, so `tuner` drives the search in its place.
"""

import os
import signal
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import tvm
import tvm_ffi
from tvm.s_tir import Schedule, ScheduleError
from tvm.s_tir import meta_schedule as ms
from tvm.s_tir.meta_schedule import _ffi_api
from tvm.target import Target

from tvm_passes.autotune import shapes, space, targets
from tvm_passes.autotune.schedules import UNTUNED, TraceJSON, as_json, replay
from tvm_passes.autotune.store import Entry, Trial

BATCH = 16
WARM_UP = 32  # trials before the model is trusted
_POPULATION = 64


def cores() -> int:
    if hasattr(os, "sched_getaffinity"):
        return len(os.sched_getaffinity(0))
    return os.cpu_count() or 1


class CostModel:
    """One xgboost model for all tasks. It is trained only when it is about to be used."""

    def __init__(self) -> None:
        self.model: Any = ms.cost_model.XGBModel(
            num_warmup_samples=WARM_UP, num_tuning_cores=min(cores(), 4)
        )
        self._waiting: dict[ms.TuneContext, list[tuple[Schedule, float | None]]] = {}
        self._count = 0

    def observe(self, context: ms.TuneContext, sch: Schedule, score: float | None) -> None:
        self._waiting.setdefault(context, []).append((sch, score))
        self._count += 1

    def train(self) -> None:
        while self._count >= WARM_UP and self._waiting:
            context, trials = self._waiting.popitem()
            candidates = [ms.MeasureCandidate(sch, []) for sch, _ in trials]
            results = [ms.runner.RunnerResult([s] if s else None, None) for _, s in trials]
            self.model.update(context, candidates, results)


class Search:
    """The search for one task. It goes on from the trials that it is told of."""

    def __init__(self, entry: Entry, target: Target, model: CostModel) -> None:
        func, self._mod, self._model = entry.task.func, entry.concrete, model
        if not targets.is_cuda(target):
            target = targets.with_defaults(target, {"num-cores": cores()})
        self._database = ms.database.MemoryDatabase()
        self._workload = self._database.commit_workload(self._mod)
        self._seen: set[int] = set()
        self._ready: list[TraceJSON] = []
        with _interrupts_deferred():
            self._context = _context(self._mod, target, space.generator(func, target))
            designs = space.sketches(func, target)
            if not shapes.variables(func):
                designs += self._context.generate_design_space()
            self._exhausted = not designs
            if designs:
                self._context.pre_tuning(2**30, BATCH, designs, self._database, model.model)

    def observe(self, trial: Trial) -> None:
        if trial.trace == UNTUNED:
            return
        try:
            sch = replay(self._mod["main"], trial.trace)
        except (ValueError, ScheduleError, tvm.error.InternalError):
            return  # a record that was edited, or that this TVM can no longer replay
        self._seen.add(tvm_ffi.structural_hash(sch.mod))
        self._model.observe(self._context, sch, trial.score)
        if trial.score is not None:
            record = ms.database.TuningRecord(sch.trace, self._workload, [float(trial.score)])
            self._database.commit_tuning_record(record)

    def propose(self, count: int) -> list[TraceJSON]:
        """Up to `count` schedules that have not been tried, and none once there are no more."""
        while len(self._ready) < count and not self._exhausted:
            with _interrupts_deferred():
                self._model.train()
                candidates: Any = self._context.generate_measure_candidates()
            self._exhausted = candidates is None
            for candidate in candidates or []:
                if (key := tvm_ffi.structural_hash(candidate.sch.mod)) not in self._seen:
                    self._seen.add(key)
                    self._ready.append(as_json(candidate.sch.trace))
        batch, self._ready = self._ready[:count], self._ready[count:]
        return batch


def _context(mod: tvm.IRModule, target: Target, generator: ms.SpaceGenerator) -> ms.TuneContext:
    """A TuneContext, made without its `__init__`, which always loads every tensor intrinsic."""
    strategy = ms.search_strategy.EvolutionarySearch(
        population_size=_POPULATION, init_min_unmeasured=BATCH, genetic_num_iters=2
    )
    threads, seed = min(cores(), 8), -1
    context = _ffi_api.TuneContext(mod, target, generator, strategy, "main", threads, seed, _silent)
    _ffi_api.TuneContextInitialize(context)
    return context


def _silent(*_: Any) -> None:
    pass


@contextmanager
def _interrupts_deferred() -> Iterator[None]:
    """Deliver Ctrl-C afterwards. Raised in a callback from MetaSchedule, it kills the process."""
    main = threading.current_thread() is threading.main_thread()
    if not main or not callable(handler := signal.getsignal(signal.SIGINT)):
        yield
        return
    received: list[Any] = []
    signal.signal(signal.SIGINT, lambda *args: received.append(args))
    try:
        yield
    finally:
        signal.signal(signal.SIGINT, handler)
        if received:
            handler(*received[0])
