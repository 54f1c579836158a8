"""From a stored trace to the scheduled function that is built."""

import importlib
import json
from typing import Any

import tvm
from tvm import tirx
from tvm.s_tir import Schedule
from tvm.s_tir.schedule import Trace
from tvm.target import Target

from tvm_passes.autotune.tiles import with_constant_tiles
from tvm_passes.execution import modules
from tvm_passes.ir.marks import TUNED

# A trace as MetaSchedule writes it: [instructions, decisions].
TraceJSON = list[Any]

# The trace with no instruction stands for what a build does without tuning.
UNTUNED: TraceJSON = [[], []]


def load_tensor_intrinsics() -> None:
    """Register wmma and its kin. That takes many seconds, so it is done only on demand."""
    importlib.import_module("tvm.s_tir.tensor_intrin")


def as_json(trace: Trace) -> TraceJSON:
    """TVM's two converters each leave something: one the index maps, the other the constants."""
    return json.loads(json.dumps(trace.as_json(), default=lambda constant: constant.value))


def replay(func: tirx.PrimFunc, trace: TraceJSON) -> Any:
    if any(instruction[0] == "Tensorize" for instruction in trace[0]):
        load_tensor_intrinsics()
    sch = Schedule(tvm.IRModule({"main": func}))
    Trace.apply_json_to_schedule(trace, sch)
    return sch


def scheduled(func: tirx.PrimFunc, trace: TraceJSON, target: Target) -> tirx.PrimFunc:
    """`func` under `trace`, with its shapes as symbolic as they were."""
    if trace == UNTUNED:
        return modules.scheduled(func, target)
    return with_constant_tiles(replay(func, trace).mod["main"]).with_attr(TUNED, True)
