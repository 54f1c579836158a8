"""Powers that need no logarithm."""

from collections.abc import Callable

from tvm.ir import Call, Var
from tvm.ir.prim import Cast, Let, Mul

from tvm_passes import intrinsics
from tvm_passes.core import ir
from tvm_passes.core.facts import Facts
from tvm_passes.core.ir import Expr
from tvm_passes.core.rewrite import rule
from tvm_passes.rules import constants
from tvm_passes.rules.constants import FORMATS, HALVES, element


def _operand(e: Expr, name: str, facts: Facts) -> Expr | None:
    """The operand of `e` if it calls `name`, or is bound to such a call that reads no memory."""
    e = ir.unkept(e)
    if (bound := facts.value_of(e)) is not None:
        return None if facts.reads_memory(bound) else _operand(bound, name, facts)
    return e.args[0] if ir.op_name(e) == name else None


@rule(Call, once=True)
def next_power_of_two(e: Expr, facts: Facts) -> Expr | None:
    """pow(2, ceil(log2(x))) and exp2(ceil(log2(x))) -> the least power of two that is >= x"""
    name = ir.op_name(e)
    if name not in ("tirx.pow", "tirx.exp2") or element(e) not in FORMATS:
        return None
    if name == "tirx.pow" and constants.value_of(e.args[0], facts) != 2:
        return None
    if (logarithm := _operand(e.args[-1], "prim.ceil", facts)) is None:
        return None
    x = _operand(logarithm, "prim.log2", facts)
    return None if x is None else intrinsics.ceil_power_of_two(x)


def _product(x: Expr, n: float) -> Expr:
    square = Mul(x, x)
    return square if n == 2 else Mul(square, x if n == 3 else square)


def _shared(x: Expr, use: Callable[[Expr], Expr]) -> Expr:
    """`use(x)`, with a name for x if it holds a power: nested ones would grow exponentially."""
    pairs = (ir.children(e) for e in ir.subexpressions(x))
    nested = any(len(pair) == 2 and pair[0].same_as(pair[1]) for pair in pairs)
    if not nested or element(x) == "bfloat16":  # TVM cannot widen a Let of that type
        return use(x)
    name = Var("base", x.ty)
    return Let(name, x, use(name))


@rule(Call, once=True)
def small_power(e: Expr, facts: Facts) -> Expr | None:
    """pow(x, n) -> 1,  x,  x*x,  (x*x)*x  or  (x*x)*(x*x),  for n from 0 to 4"""
    if ir.op_name(e) != "tirx.pow" or element(e) not in FORMATS:
        return None
    x, n = e.args[0], constants.value_of(e.args[1], facts)
    if n not in (0, 1, 2, 3, 4) or ir.dtype_of(x) != ir.dtype_of(e):
        return None
    if n < 2:
        return x if n else constants.build(1, ir.dtype_of(e), for_cuda=False)
    if element(e) not in HALVES:
        return _shared(x, lambda x: _product(x, n))
    if n == 2:  # exact in float32, so one rounding gives the same
        return _shared(x, lambda x: intrinsics.multiply(x, x))
    wide = Cast(constants.retyped(x, "float32"), x)
    return Cast(e.ty, _shared(wide, lambda x: _product(x, n)))


RULES = (next_power_of_two, small_power)
