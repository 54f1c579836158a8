"""Evaluates a loop's bounds once, before the loop, where they come from memory.

TVM copies a loop's minimum into each use of its variable, and C evaluates the extent before each
iteration. Either would see a store that the body has made in between.
"""

import functools

from tvm import tirx
from tvm.ir import TensorLoad, Var, prim

from tvm_passes.core import ir
from tvm_passes.core.facts import Facts
from tvm_passes.core.ir import Expr, Stmt
from tvm_passes.core.memory import Memory, written_by
from tvm_passes.core.walk import Mutator, with_parts


def pin_loop_bounds(func: tirx.PrimFunc, facts: Facts) -> tirx.PrimFunc:
    loops = (s for s in ir.substatements(func.body) if type(s) is tirx.For)
    if all(type(s.min) is prim.IntImm and _is_plain(s, facts) for s in loops):
        return func
    return _Pinner(func).function(func, facts)


def _is_plain(loop: Stmt, facts: Facts) -> bool:
    return loop.min.value == 0 and (
        type(loop.extent) is prim.IntImm or not facts.reads_memory(loop.extent)
    )


def _can_be_bound(e: Expr) -> bool:
    """TVM fails on a binding that holds a float type which it has to emulate."""
    types = map(ir.dtype_of, ir.subexpressions(e))
    return not any(dtype.startswith(("bfloat16", "float8")) for dtype in types)


class _Pinner(Mutator):
    def __init__(self, func: tirx.PrimFunc) -> None:
        self._func = func

    @functools.cached_property
    def _memory(self) -> Memory:
        return Memory(self._func)

    def stmt(self, s: Stmt, facts: Facts) -> Stmt:
        s = self.inside_stmt(s, facts)
        if type(s) is not tirx.For or s.kind == tirx.ForKind.THREAD_BINDING:
            return s
        # TVM simplifies the extent of a loop that it shifts to start at 0, before data is hidden.
        shifted = type(s.min) is not prim.IntImm or s.min.value != 0
        bindings, bounds = [], []
        for name, bound, simplified in (("first", s.min, False), ("extent", s.extent, shifted)):
            computed = type(bound) is not Var and facts.is_data(bound) and _can_be_bound(bound)
            if computed and (simplified or self._changes(bound, s.body)):
                bindings.append(tirx.Bind(Var(name, bound.ty), bound))
                bound = bindings[-1].var
            bounds.append(bound)
        return ir.seq([*bindings, with_parts(s, bounds, [s.body])]) if bindings else s

    def _changes(self, bound: Expr, body: Stmt) -> bool:
        loaded = [e.source for e in ir.subexpressions(bound) if type(e) is TensorLoad]
        written = written_by(body) if loaded else set()
        return any(self._memory.may_change(buffer, written) for buffer in loaded)
