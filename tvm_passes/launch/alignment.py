"""Lets a kernel load whole vectors from an argument that starts at a symbolic offset.

TVM loads lane by lane unless it sees that the address is a multiple of the number of lanes. An
offset nearly always is one, so the guard checks that. Sizes often are not, and are left alone.
"""

from tvm.ir import prim

from tvm_passes.core import ir, record
from tvm_passes.core.facts import Facts
from tvm_passes.core.ir import Expr
from tvm_passes.launch.gathers import Gathers
from tvm_passes.launch.host import Host


def aligned(index: Expr, owner: Expr, host: Host, gathers: Gathers, facts: Facts) -> Expr:
    """`index` into `owner`, with the offset written as a multiple if only that hides one."""
    ramp = gathers.resolved(index)
    if type(ramp) is not prim.Ramp or ir.dtype_of(ramp.base) != "int64":
        return index
    lanes, offset = ir.lanes_of(ir.dtype_of(ramp)), ir.cast("int64", owner.elem_offset)
    if not lanes or facts.terms(ramp.stride) != 1 or not _holds_vectors(owner, lanes):
        return index
    start = facts.terms(offset)
    if start.constant is not None or start.content % lanes == 0 or not host.is_fixed(start):
        return index
    _, rest = gathers.addends(ramp.base, facts)  # what is gathered is mostly whole rows
    if (rest - start).content % lanes:
        return index
    record.fired("aligned_offset")
    host.require_multiple(start, lanes)
    unit = ir.const(lanes, "int64")
    base = prim.Add(prim.Sub(ramp.base, offset), prim.Mul(prim.FloorDiv(offset, unit), unit))
    return prim.Ramp(base, ramp.stride, ramp.lanes)


def _holds_vectors(buffer: Expr, lanes: int) -> bool:
    """Whether the alignment that the buffer declares for its memory is that of such a vector."""
    element = buffer.dtype
    size = element.bits // 8 * element.lanes * lanes
    return size > 0 and buffer.data_alignment % size == 0
