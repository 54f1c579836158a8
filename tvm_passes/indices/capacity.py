"""The memory behind each global buffer, and how far into it a kernel may read or write."""

import functools

from tvm import tirx
from tvm.ir import Var, prim

from tvm_passes import ir
from tvm_passes.analysis.nature import buffer_parameters
from tvm_passes.ir import Expr


def owners_of(func: tirx.PrimFunc) -> dict[Var, Var]:
    """The argument or allocation that each flat global buffer is a view of.

    Only the owner's shape bounds an address, because nothing checks the shape of a view.
    """
    owners, found = set(buffer_parameters(func)), {}
    for s in ir.substatements(func.body):
        if type(s) is tirx.AllocBuffer and s.buffer.scope() == "global":
            owners.add(owner := s.buffer)
        elif type(s) is not tirx.DeclBuffer or (owner := ir.viewed_by(s)) not in owners:
            continue
        if _is_flat(s.buffer) and s.buffer.dtype == owner.dtype:
            found[s.buffer] = owner
    return found


def _is_flat(buffer: Expr) -> bool:
    return ir.is_zero(buffer.elem_offset) and len(buffer.shape) == 1 and not buffer.strides


def reach(buffer: Expr) -> Expr:
    """A bound on the absolute value of every valid offset into a buffer."""
    shape, strides = ([ir.cast("int64", n) for n in x] for x in (buffer.shape, buffer.strides))
    zero, one = ir.const(0, "int64"), ir.const(1, "int64")
    if strides:
        steps = (prim.Max(stride, prim.Sub(zero, stride)) for stride in strides)
        cells = functools.reduce(prim.Add, map(prim.Mul, shape, steps), one)
    else:
        cells = functools.reduce(prim.Mul, shape, one)
    return prim.Add(cells, ir.cast("int64", buffer.elem_offset))
