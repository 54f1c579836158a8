"""Repairs vector stores whose values TVM's NarrowDataType leaves narrower than their buffers."""

from tvm import tirx

from tvm_passes.core import ir
from tvm_passes.core.facts import Facts
from tvm_passes.core.ir import Stmt
from tvm_passes.core.walk import Mutator


class _Widener(Mutator):
    def stmt(self, s: Stmt, facts: Facts) -> Stmt:
        if type(s) is not tirx.BufferStore:
            return self.inside_stmt(s, facts)
        if not ir.dtype_of(s.value).startswith("int32x"):
            return s
        repaired = ir.store(s.buffer, s.value, s.indices)
        return s if repaired.value.same_as(s.value) else repaired


def widen_stored_values(func: tirx.PrimFunc, facts: Facts) -> tirx.PrimFunc:
    return _Widener().function(func, facts)
