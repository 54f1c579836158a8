"""Places each shared index just before the first statement that needs it."""

from collections import Counter

from tvm import tirx
from tvm.ir import Var

from tvm_passes import ir
from tvm_passes.ir import Expr, Stmt
from tvm_passes.ir.memo import memoised
from tvm_passes.rewriting.walk import with_parts


def place(kernel: Stmt, definitions: dict[Var, Expr]) -> Stmt:
    """Bind each variable that `kernel` uses, in the innermost scope that holds all of its uses.

    A definition may use earlier ones, and must be safe to compute where it is not needed.
    """
    bindings = [tirx.Bind(var, value) for var, value in definitions.items()]
    closure: dict[int, frozenset[int]] = {}  # from a variable to the bindings that it needs

    def of_exprs(exprs: list[Expr]) -> frozenset[int]:
        handles = (var.__chandle__() for var in ir.variables(*exprs))
        return frozenset().union(*(closure[h] for h in handles if h in closure))

    @memoised
    def of_stmt(s: Stmt) -> tuple[frozenset[int], frozenset[int]]:
        """The bindings that `s` itself needs, and those that it and its bodies need."""
        exprs, bodies = ir.parts(s)
        own = of_exprs(list(exprs))
        return own, own.union(*(of_stmt(body)[1] for body in bodies))

    def visit(s: Stmt, bound: frozenset[int]) -> Stmt:
        own, everything = of_stmt(s)
        if everything <= bound:
            return s
        exprs, bodies = ir.parts(s)
        uses = Counter(k for body in bodies for k in of_stmt(body)[1] - bound)
        here = (own - bound) | {k for k, count in uses.items() if count > 1}
        if type(s) is not tirx.SeqStmt:
            inner = with_parts(s, list(exprs), [visit(body, bound | here) for body in bodies])
            return ir.seq([*(bindings[k] for k in sorted(here)), inner])
        result = []
        for body in bodies:
            first = (of_stmt(body)[1] & here) - bound
            bound |= first
            result += [*(bindings[k] for k in sorted(first)), visit(body, bound)]
        return ir.seq(result)

    for k, (var, value) in enumerate(definitions.items()):
        closure[var.__chandle__()] = of_exprs([value]) | {k}
    return visit(kernel, frozenset())
