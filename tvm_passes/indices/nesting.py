"""Nests each bounds check in an earlier one that it implies.

The edge of a tile unrolls to `if i < n: A; if i + 1 < n: B`. With B inside A's branch, the CUDA
compiler can reuse what A has loaded, such as a bias. Equivalent checks merge. Branches with no math
function are left alone, because the compiler predicates those and issues their loads together.
"""

import dataclasses
from collections.abc import Iterable

from tvm import tirx
from tvm.ir import prim

from tvm_passes import ir
from tvm_passes.analysis.facts import Facts
from tvm_passes.ir import Expr, Stmt

MOST_DEPTH = 16


@dataclasses.dataclass
class _Branch:
    test: Expr  # the condition before narrowing, which the facts understand
    condition: Expr  # the condition after narrowing
    body: list[Stmt]


def nest(sequence: Iterable[tuple[Stmt, Stmt, Facts]]) -> Stmt:
    """Joins a sequence, given each statement's original, its new form and the facts there."""
    done: list[Stmt] = []
    open_branches: list[_Branch] = []

    def add(s: Stmt) -> None:
        (open_branches[-1].body if open_branches else done).append(s)

    def close() -> None:
        branch = open_branches.pop()
        add(tirx.IfThenElse(branch.condition, ir.seq(branch.body), None))

    for old, new, facts in sequence:
        if type(old) is tirx.Bind:  # a test of its old value says nothing about its new one
            while any(ir.uses(branch.test, {old.var}) for branch in open_branches):
                close()
        if ir.is_no_op(new):
            continue
        is_check = type(old) is type(new) is tirx.IfThenElse and old.else_case is None
        is_check = is_check and not facts.is_data(old.condition) and _calls_math(old.then_case)
        test = old.condition if is_check else None
        while open_branches and (test is None or not _implies(test, open_branches[-1].test, facts)):
            close()
        if test is None or len(open_branches) == MOST_DEPTH:
            add(new)
        elif open_branches and _implies(open_branches[-1].test, test, facts):
            add(new.then_case)
        else:
            open_branches.append(_Branch(test, new.condition, [new.then_case]))
    while open_branches:
        close()
    return ir.seq(done)


def _calls_math(body: Stmt) -> bool:
    calls = (e for e in ir.expressions_under(body) if ir.is_float(ir.dtype_of(e)))
    return any((ir.op_name(e) or "").startswith("tirx.") for e in calls)


def _implies(premise: Expr, claim: Expr, facts: Facts) -> bool:
    if facts.same(premise, claim):
        return True
    if type(claim) is prim.And:
        return _implies(premise, claim.a, facts) and _implies(premise, claim.b, facts)
    return facts.assuming(premise).decide(claim) is True
