"""Takes `T.assume` out of a function's body, and keeps what it says of the sizes as a hint.

TVM's CUDA build aborts on an assumption, and llvm would rely on it although nothing checks it.
"""

from tvm import tirx

from tvm_passes import ir
from tvm_passes.analysis import declared
from tvm_passes.analysis.facts import Facts
from tvm_passes.ir import Expr, Stmt
from tvm_passes.rewriting.walk import with_bodies


def assumed_by(s: Stmt) -> Expr | None:
    is_assumption = type(s) is tirx.Evaluate and ir.op_name(s.value) == "tirx.assume"
    return s.value.args[0] if is_assumption else None


def is_about_sizes(condition: Expr, func: tirx.PrimFunc, facts: Facts) -> bool:
    """Whether `condition` uses only the function's sizes, so that it can be tested on entry."""
    variables = set(ir.variables(condition))
    return variables <= set(declared.sizes(func)) and not facts.reads_memory(condition)


def keep_as_hints(func: tirx.PrimFunc, facts: Facts) -> tirx.PrimFunc:
    if all(assumed_by(s) is None for s in ir.substatements(func.body)):
        return func
    hints = list(func.attrs.get(declared.ASSUMED, ()))

    def visit(s: Stmt, in_branch: bool) -> Stmt:
        if (condition := assumed_by(s)) is not None:
            parts = () if in_branch else ir.conjuncts(condition)
            hints.extend(part for part in parts if is_about_sizes(part, func, facts))
            return ir.no_op()
        in_branch |= type(s) in (tirx.IfThenElse, tirx.While)
        return with_bodies(s, [visit(body, in_branch) for body in ir.parts(s)[1]])

    return func.with_body(visit(func.body, False)).with_attr(declared.ASSUMED, hints)
