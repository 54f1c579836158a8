"""Repairs vector stores whose values TVM's NarrowDataType leaves narrower than their buffers."""

from tvm import tirx

from tvm_passes import ir
from tvm_passes.ir import Stmt


def widen_stored_values(func: tirx.PrimFunc) -> tirx.PrimFunc:
    return ir.map_nodes(func, tirx.BufferStore, _widened)


def _widened(s: Stmt) -> Stmt:
    if not ir.dtype_of(s.value).startswith("int32x"):
        return s
    repaired = ir.store(s.buffer, s.value, s.indices)
    return s if repaired.value.same_as(s.value) else repaired
