"""Which of a kernel's values the host can compute before it launches the kernel."""

import functools

from tvm.ir import Var, prim

from tvm_passes import intrinsics, ir
from tvm_passes.analysis.definitions import Definitions
from tvm_passes.analysis.facts import Facts
from tvm_passes.analysis.terms import Atom, Monomial, Terms
from tvm_passes.ir import Expr
from tvm_passes.ir.memo import memoised

_OPERATORS = ir.BINARY | {prim.Cast, prim.Select, prim.Not, prim.BitwiseNot}
_FLOATS = ("float32", "float64")
_CALLS = (ir.KEEP, "prim.ceil", "tirx.floor", "prim.log2", intrinsics.saturate.name)


class Computable:
    """The host can compute integer arithmetic on the variables that are defined at the launch.

    Such a value is called fixed, because it is the same in every thread. Ask `is_fixed` about
    terms, and `translated` about an expression that must keep its form, such as data.
    """

    def __init__(self, facts: Facts, through_floats: bool = False) -> None:
        """`facts` are those at the launch.

        With `through_floats`, `translated` also takes values such as `ceil(log2(n))`.
        """
        self.facts = facts
        self._floats = _FLOATS if through_floats else ()
        self._translated = memoised(self._translate)
        self._level = facts.definitions.level
        self._is_fixed_atom = functools.cache(self._has_fixed_parts)

    def is_fixed(self, value: Atom | Terms) -> bool:
        if isinstance(value, Atom):
            return self._is_fixed_atom(value)
        return all(self._is_fixed_atom(atom) for monomial in value.items for atom in monomial)

    def translated(self, e: Expr, facts: Facts) -> Expr | None:
        """`e` in the host's variables, or None if it is not fixed. A division in it may trap."""
        return self._translated(e, facts.definitions)

    def cannot_trap(self, value: Terms) -> bool:
        """Whether each divisor is positive, even if the kernel would never have divided by it."""
        divisions = (atom for atom in value.nested_atoms() if atom.kind in ("div", "mod"))
        return all(self.facts.positive(atom.args[1]) for atom in divisions)

    def by_varying(self, value: Terms) -> dict[Monomial, Terms]:
        """Splits each term into what varies among the threads, and the fixed stride that scales it.

        With sizes n and m, `i*n + i*m + 4*j + n` gives {i: n + m, j: 4, (): n}.
        """
        strides: dict[Monomial, dict[Monomial, int]] = {}
        for monomial, c in value.items.items():
            varying = tuple(a for a in monomial if not self._is_fixed_atom(a))
            fixed = tuple(a for a in monomial if a not in varying)
            strides.setdefault(varying, {})[fixed] = c
        return {varying: Terms(stride) for varying, stride in strides.items()}

    def operands(self, atom: Atom) -> tuple[Terms, ...]:
        """The operands of an atom. A cast of an int64 index to int32 is opaque, but has one."""
        e = atom.expr
        if atom.kind == "opaque" and not atom.data and atom.dtype == "int32":
            is_narrowing = type(e) is prim.Cast and ir.dtype_of(e.value) == "int64"
            return atom.choices if is_narrowing else ()
        return atom.args

    def _has_fixed_parts(self, atom: Atom) -> bool:
        if atom.kind == "var":  # the host computes terms in int64, which cannot hold a uint64
            return atom.level <= self._level and atom.dtype != "uint64"
        operands = self.operands(atom)
        return bool(operands) and not atom.data and all(map(self.is_fixed, operands))

    def _translate(self, e: Expr, at: Definitions) -> Expr | None:
        kind, dtype = type(e), ir.dtype_of(e)
        is_integer = ir.is_integer(dtype) and ir.lanes_of(dtype) == 1
        if not is_integer and dtype != "bool" and dtype not in self._floats:
            return None
        if kind is prim.IntImm or kind is prim.FloatImm:
            return e
        if kind is Var:
            link = at.find(e)
            if link is None or link.level <= self._level:
                return e
            return None if link.value is None else self._translated(link.value, link.outer)
        if kind not in _OPERATORS and ir.op_name(e) not in _CALLS:
            return None
        operands = [self._translated(operand, at) for operand in ir.children(e)]
        return None if any(x is None for x in operands) else ir.with_children(e, operands)
