"""Puts an upper bound on the count of each 64-bit left shift, for TVM's Analyzer.

Without one, the Analyzer's own arithmetic overflows: it takes `2 << i` for at most 256, and drops
the `min(1024, ...)` from a thread extent. A count loses its bound when we hide its loop's extent.
"""

from tvm import tirx
from tvm.ir import prim

from tvm_passes import ir
from tvm_passes.ir import Expr


def bound_shift_counts(func: tirx.PrimFunc) -> tirx.PrimFunc:
    return ir.map_nodes(func, prim.LShift, _bounded)


def _bounded(e: Expr) -> Expr:
    """Every count from 64 up gives the same value."""
    if ir.dtype_of(e) != "int64" or type(e.b) is prim.IntImm:
        return e
    return prim.LShift(e.a, prim.Min(e.b, ir.const_like(64, e.b)))
