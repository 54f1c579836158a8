"""Mends the steps of Relax's lowering that go wrong before any TIR pass runs.

Each replacement stays installed, and does as stock does outside `pass_context()`.
"""

import functools
from collections.abc import Callable, Collection
from contextlib import suppress
from typing import Any

import tvm
import tvm_ffi
from tvm import s_tir, te, tirx
from tvm.ir import TensorLoad, prim

from tvm_passes import intrinsics, ir
from tvm_passes.analysis.constants import FORMATS
from tvm_passes.ir import Stmt
from tvm_passes.options import active_options
from tvm_passes.rewriting.walk import with_bodies

Legaliser = Callable[[Any, Any], Any]
_OVERRIDING = 11  # the level of an attribute that replaces TVM's own


def _is_on() -> bool:
    options = active_options()
    return options is not None and options.protect_data


@functools.cache
def install() -> None:
    from tvm.s_tir.dlight.base import transform as dlight

    _replace("floor_mod", FORMATS, _exactly("floor_mod", intrinsics.floor_mod))
    _replace("floor_divide", FORMATS, _exactly("floor_divide", intrinsics.floor_divide))
    for name in ("power", "log_add_exp", "isnan", "isinf", "isfinite"):
        _replace(name, ["bfloat16"], _in_float32)
    dlight._apply_rules = functools.partial(_schedule, dlight._apply_rules)


def _replace(name: str, dtypes: Collection[str], ours: Legaliser) -> None:
    """Legalise an operator with `ours` where its first operand has one of these types."""
    stock = tvm.ir.Op.get(f"relax.{name}").get_attr("FLegalize")

    def legalise(builder: Any, call: Any) -> Any:
        applies = _is_on() and str(call.args[0].ty.dtype) in dtypes
        return (ours if applies else stock)(builder, call)

    tvm.ir.register_op_attr(f"relax.{name}", "FLegalize", legalise, _OVERRIDING)


def _in_float32(_builder: Any, call: Any) -> Any:
    """For the operators that TVM refuses to write in bfloat16."""
    astype = tvm.relax.op.astype
    result = tvm.ir.Call(call.op, [astype(x, "float32") for x in call.args])
    return result if str(call.ty.dtype) == "bool" else astype(result, "bfloat16")


def _exactly(name: str, operation: intrinsics.Intrinsic) -> Legaliser:
    """Legalises with `operation`. TVM's own `a - floor(a / b) * b` gives 64 for 1e9 % 7."""
    from tvm.relax.transform.legalize_ops.binary import _binary

    def compute(a: Any, b: Any) -> Any:
        if not any(isinstance(x, te.Tensor) for x in (a, b)):
            return operation(a, b)
        shapes = tvm.topi.atan2(a, b)  # used only to broadcast: nothing folds its operands
        axes = [axis.var for axis in shapes.op.axis]
        value = operation(*shapes.op.body[0].args)
        return te.compute(
            shapes.shape,
            lambda *at: ir.substitute(value, dict(zip(axes, at, strict=True))),
            f"T_{name}",
            shapes.op.tag,
        )

    compute.__name__ = name  # which names the kernel
    return _binary(compute)


def _schedule(
    stock: Callable[..., Any], func: tirx.PrimFunc, target: Any, rules: list[Any], **kwargs: Any
) -> Any:
    """Runs DLight without the blocks of empty tensors, such as (6, 0), where it divides by zero.

    A rule that raises leaves the function to the next one.
    """
    if not _is_on():
        return stock(func, target, rules, **kwargs)
    if not (body := _without_empty_blocks(func.body)).same_as(func.body):
        func = func.with_body(body)
        if not any(type(s) is tirx.BufferStore for s in ir.substatements(body)):
            return [s_tir.Schedule(func)]
    func = ir.with_body(func, _without_unit_sums(func.body))
    for rule in rules[:-1]:
        with suppress(Exception):
            if (found := stock(func, target, [rule], **kwargs)) is not None:
                return found
    return stock(func, target, rules[-1:], **kwargs)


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
