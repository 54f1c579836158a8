"""Keeps TVM's HoistIfThenElse from dropping work.

That pass moves an `if` with no `else` out of a loop. Where the condition is false, the whole loop
is then skipped, including other work in it: the other arm of an enclosing branch, or a call with
effects. With an empty `else`, the pass keeps a copy of the loop for that case.
"""

from tvm import tirx

from tvm_passes import ir
from tvm_passes.analysis.facts import Facts
from tvm_passes.ir import Stmt
from tvm_passes.rewriting.walk import with_bodies


def complete_branches(func: tirx.PrimFunc, facts: Facts) -> tirx.PrimFunc:
    def visit(s: Stmt, beside_work: bool) -> Stmt:
        exprs, old = ir.parts(s)
        if not old:
            return s
        if type(s) is tirx.SeqStmt:
            bindings = [part.value for part in old if type(part) is tirx.Bind]
            # TVM moves nothing out of a sequence of several other statements.
            alone = len(old) - len(bindings) == 1
            inner = alone and (beside_work or not all(map(facts.is_pure, bindings)))
        else:
            inner = beside_work or len(old) > 1 or not all(map(facts.is_pure, exprs))
        new = [visit(body, inner) for body in old]
        if type(s) is tirx.IfThenElse and len(old) == 1 and beside_work:
            return tirx.IfThenElse(s.condition, new[0], ir.no_op())
        return with_bodies(s, new)

    return ir.with_body(func, visit(func.body, False))
