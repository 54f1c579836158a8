"""Mends DLight's scheduling. The replacement does as stock does outside `pass_context()`."""

import functools
from collections.abc import Callable
from contextlib import suppress
from typing import Any

import tvm_ffi
from tvm import s_tir, tirx
from tvm.ir import TensorLoad, prim

from tvm_passes import ir
from tvm_passes.ir import Stmt
from tvm_passes.options import protects_data
from tvm_passes.rewriting.walk import with_bodies

_ORDER, _STAGES = "software_pipeline_order", "software_pipeline_stage"
Prepare = Callable[[tirx.PrimFunc, Any], tirx.PrimFunc]


def install(prepare: Prepare) -> None:
    """`prepare(func, target)` runs on each function before DLight's rules do."""
    from tvm.s_tir.dlight.base import transform

    transform._apply_rules = functools.partial(_schedule, transform._apply_rules, prepare)


def _schedule(
    stock: Callable[..., Any],
    prepare: Prepare,
    func: tirx.PrimFunc,
    target: Any,
    rules: list[Any],
    **kwargs: Any,
) -> Any:
    """Runs DLight without the blocks of empty tensors, such as (6, 0), where it divides by zero.

    A rule that raises leaves the function to the next one.
    """
    if not protects_data():
        return stock(func, target, rules, **kwargs)
    if not (body := _without_empty_blocks(func.body)).same_as(func.body):
        func = func.with_body(body)
        if not any(type(s) is tirx.BufferStore for s in ir.substatements(body)):
            return [s_tir.Schedule(func)]
    func = prepare(ir.with_body(func, _without_unit_sums(func.body)), target)
    for rule in rules[:-1]:
        with suppress(Exception):
            if (found := stock(func, target, [rule], **kwargs)) is not None:
                return list(map(_without_unit_pipelines, found))
    return stock(func, target, rules[-1:], **kwargs)


def _without_unit_pipelines(sch: Any) -> Any:
    """Mends the schedule for int8 tensor cores, on which `InjectSoftwarePipeline` aborts.

    It pipelines a loop of one turn inside the main pipelined loop. Without that, the main loop has
    five steps: each operand goes to registers and on to shared memory, and the last multiplies.
    """
    mended: list[Stmt] = []

    def mend(loop: Stmt) -> Stmt:
        if _STAGES not in loop.annotations:
            return loop
        is_inner = len(loop.annotations[_STAGES]) == 3
        if is_inner and type(loop.extent) is prim.IntImm and loop.extent.value == 1:
            plan = {}
        elif mended:  # the loop around it
            plan = {_ORDER: [0, 3, 1, 4, 2], _STAGES: [0, 0, 0, 0, 1]}
        else:
            return loop
        mended.append(loop)
        return tirx.For(loop.loop_var, loop.min, loop.extent, loop.kind, loop.body, None, plan)

    func = ir.map_nodes(sch.mod["main"], tirx.For, mend)
    return s_tir.Schedule(func) if mended else sch


def _without_unit_sums(s: Stmt) -> Stmt:
    """Writes a reduction of one term as a plain store.

    DLight inlines the next block into both its start and its update, so a bias is added twice.
    """
    if type(s) is not s_tir.SBlockRealize or (block := s.block).init is None:
        return with_bodies(s, list(map(_without_unit_sums, ir.parts(s)[1])))
    reduced = [axis for axis in block.iter_vars if axis.iter_type == tirx.IterVar.CommReduce]
    is_unit = all(type(x.dom.extent) is prim.IntImm and x.dom.extent.value == 1 for x in reduced)
    if not is_unit or not type(block.init) is type(block.body) is tirx.BufferStore:
        return s

    def started(load: Any) -> Any:
        return block.init.value if load.source.same_as(block.init.buffer) else load

    body = tvm_ffi.structural_map(block.body, (TensorLoad, started))
    axes = [tirx.IterVar(x.dom, x.var, tirx.IterVar.DataPar) for x in block.iter_vars]
    plain = s_tir.SBlock(axes, block.reads, block.writes, block.name_hint, body)
    return s_tir.SBlockRealize(s.iter_values, s.predicate, plain)


def _without_empty_blocks(s: Stmt) -> Stmt:
    if type(s) is s_tir.SBlockRealize:
        axes = (axis for axis in s.block.iter_vars if axis.iter_type == tirx.IterVar.DataPar)
        if any(ir.is_zero(axis.dom.extent) for axis in axes):
            return ir.no_op()
    old = ir.parts(s)[1]
    new = list(map(_without_empty_blocks, old))
    is_emptied = type(s) is tirx.For and ir.is_no_op(new[0]) and not ir.all_same(old, new)
    return new[0] if is_emptied else with_bodies(s, new)
