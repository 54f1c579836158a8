"""How far from an argument's start a kernel may read or write."""

import functools

from tvm import tirx
from tvm.ir import Var, prim

from tvm_passes.core import ir
from tvm_passes.core.ir import Expr
from tvm_passes.core.nature import buffer_parameters


def capacities(func: tirx.PrimFunc) -> dict[Var, Expr]:
    """For each flat view of a compact argument, an index that no access in bounds reaches.

    It comes from the argument's shape, which the host checks, and not from the view's own.
    """
    compact = {buffer for buffer in buffer_parameters(func) if not buffer.strides}
    found = {}
    for s in ir.substatements(func.body):
        if type(s) is tirx.DeclBuffer and (argument := ir.viewed_by(s)) in compact:
            view = s.buffer
            is_flat = len(view.shape) == 1 and not view.strides and _is_zero(view.elem_offset)
            if is_flat and view.dtype == argument.dtype:
                one = ir.const(1, "int64")
                cells = functools.reduce(prim.Mul, (_wide(n) for n in argument.shape), one)
                found[view] = prim.Add(cells, _wide(argument.elem_offset))
    return found


def _wide(e: Expr) -> Expr:
    return ir.cast("int64", e)


def _is_zero(e: Expr) -> bool:
    return type(e) is prim.IntImm and e.value == 0
