"""Skips a launch that has no threads. TVM would run it with an extent of 1."""

import functools

from tvm import tirx
from tvm.ir import Var, prim

from tvm_passes import ir
from tvm_passes.analysis.facts import Facts
from tvm_passes.ir import Expr, Stmt
from tvm_passes.rewriting import record
from tvm_passes.rewriting.walk import Mutator, with_parts

_DECLARATIONS = (tirx.Bind, tirx.AllocBuffer, tirx.DeclBuffer)


def _is_positive(extent: Expr) -> Expr:
    return prim.LT(ir.const_like(0, extent), extent)


class _Extents(Mutator):
    """Finds the thread extents that may be 0 or less.

    If all of a kernel's work is inside one, the host can test it and skip the launch. Any other is
    tested in the kernel, around its own body.
    """

    def __init__(self) -> None:
        self.conditions: list[Expr] = []
        self._values: dict[Var, Expr] = {}  # of the kernel's own bindings, which the host lacks
        self._encloses_all = True

    def stmt(self, s: Stmt, facts: Facts) -> Stmt:
        if type(s) is tirx.Bind:
            self._values[s.var] = s.value
        elif type(s) is tirx.SeqStmt:
            self._encloses_all &= sum(type(part) not in _DECLARATIONS for part in s.seq) <= 1
        elif type(s) not in (tirx.AttrStmt, *_DECLARATIONS):
            self._encloses_all = False
        if not ir.is_thread_scope(s) or facts.positive(s.value):
            return self.inside_stmt(s, facts)
        record.fired("skip_empty_launch")
        if self._encloses_all:
            self.conditions.append(_is_positive(self._written_out(s.value)))
            return self.inside_stmt(s, facts)
        s = self.inside_stmt(s, facts)
        return with_parts(s, [s.value], [tirx.IfThenElse(_is_positive(s.value), s.body, None)])

    def _written_out(self, e: Expr) -> Expr:
        bound = (var for var in ir.variables(e) if var in self._values)
        return ir.substitute(e, {var: self._written_out(self._values[var]) for var in bound})


def skip_if_empty(launch: Stmt, facts: Facts) -> Stmt:
    extents = _Extents()
    launch = extents.stmt(launch, facts)
    return only_if(extents.conditions, launch)


def only_if(tests: list[Expr], launch: Stmt) -> Stmt:
    """`launch` under all the tests. They nest, because a later one may divide by an earlier."""
    return functools.reduce(
        lambda body, test: tirx.IfThenElse(test, body, None), reversed(tests), launch
    )
