"""Lets a kernel load whole vectors from an argument that starts at a symbolic offset.

TVM loads lane by lane unless it sees that the address is a multiple of the number of lanes. An
offset nearly always is one, so the guard checks that. Sizes often are not, and are left alone.
"""

from tvm.ir import prim

from tvm_passes import ir
from tvm_passes.analysis.facts import Facts
from tvm_passes.indices.gathers import Gathers
from tvm_passes.ir import Expr
from tvm_passes.rewriting import record
from tvm_passes.versions.conditions import Condition
from tvm_passes.versions.host import Host

_VECTOR_BYTES = (2, 4, 8, 16, 32)


def aligned(index: Expr, owner: Expr, host: Host, gathers: Gathers, facts: Facts) -> Expr:
    """Makes a vector's address visibly aligned, if only the buffer's `elem_offset` is in doubt.

    The host then checks that the offset is a multiple of the lanes, and it is written as one.
    """
    ramp = gathers.resolved(index)
    if type(ramp) is not prim.Ramp or ir.dtype_of(ramp.base) != "int64":
        return index
    lanes, offset = ir.lanes_of(ir.dtype_of(ramp)), ir.cast("int64", owner.elem_offset)
    size = owner.dtype.bits // 8 * owner.dtype.lanes * lanes
    if size not in _VECTOR_BYTES or facts.terms(ramp.stride) != 1:
        return index
    start = facts.terms(offset)
    if facts.is_multiple(start, lanes) or start.offset % lanes or not host.is_fixed(start):
        return index
    data, rest = gathers.addends(ramp.base, facts)
    if not all(facts.is_multiple(x, lanes) for x in (rest - start, *data)):
        return index
    record.fired("aligned_offset")
    host.require(Condition.multiple(host.value(start), lanes))
    host.require(Condition.aligned(owner, size))
    unit = ir.const(lanes, "int64")
    base = prim.Add(prim.Sub(ramp.base, offset), prim.Mul(prim.FloorDiv(offset, unit), unit))
    return prim.Ramp(base, ramp.stride, ramp.lanes)
