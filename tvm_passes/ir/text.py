"""An integer expression or a condition as a person would write it, without TVMScript's types."""

from collections.abc import Callable
from typing import Any

from tvm.ir import Var, prim

from tvm_passes import ir
from tvm_passes.ir import Expr

# Each operator's spelling, and how tightly it binds.
_INFIX: dict[Any, tuple[str, int]] = {
    prim.Or: ("or", 1), prim.And: ("and", 2),
    prim.LT: ("<", 4), prim.LE: ("<=", 4), prim.GT: (">", 4), prim.GE: (">=", 4),
    prim.EQ: ("==", 4), prim.NE: ("!=", 4), prim.BitwiseAnd: ("&", 5),
    prim.LShift: ("<<", 6), prim.RShift: (">>", 6), prim.Add: ("+", 7), prim.Sub: ("-", 7),
    prim.Mul: ("*", 8), prim.FloorDiv: ("//", 8), prim.FloorMod: ("%", 8),
    prim.Div: ("/", 8), prim.Mod: ("%", 8),
}  # fmt: skip
_NOT = 3


def text_of(e: Expr, special: Callable[[Expr], Expr | str | None] = lambda _: None) -> str:
    """`special` may give, for any part, its text or another expression to write in its place."""

    def text(e: Expr, around: int = 0) -> str:
        kind, operands = type(e), ir.children(e)
        if (own := special(e)) is not None:
            return own if isinstance(own, str) else text(own, around)
        if kind is Var:
            return str(e.name)
        if kind in (prim.IntImm, prim.FloatImm):
            return str(e.value)
        is_widening = kind is prim.Cast and ir.dtype_of(e) + ir.dtype_of(e.value) == "int64int32"
        if is_widening or ir.op_name(e) in (ir.KEEP, ir.LIKELY, ir.INVARIANT):
            return text(operands[0], around)
        if kind is prim.Add and type(e.b) is prim.IntImm and -(2**31) < e.b.value < 0:
            return text(prim.Sub(e.a, ir.const_like(-e.b.value, e)), around)
        if kind is prim.Not:
            whole, level = f"not {text(e.a, _NOT)}", _NOT
        elif kind in _INFIX:
            sign, level = _INFIX[kind]
            whole = f"{text(e.a, level)} {sign} {text(e.b, level + 1)}"
        elif operands and kind in (prim.Min, prim.Max, prim.Select, prim.Cast):
            name = ir.dtype_of(e) if kind is prim.Cast else kind.__name__.lower()
            return f"{name}({', '.join(map(text, operands))})"
        else:
            return str(e).splitlines()[-1]  # the lines before it declare its variables
        return f"({whole})" if level < around else whole

    return text(e)
