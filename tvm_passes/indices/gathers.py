"""Shortens the 64-bit sums that have data in them, such as the address of a gathered row."""

import functools
from collections.abc import Callable, Mapping

from tvm.ir import Var, prim

from tvm_passes import ir
from tvm_passes.analysis.facts import Facts
from tvm_passes.analysis.terms import Terms
from tvm_passes.indices.indices import WIDEST_VECTOR, Indices, Narrow, TooWide
from tvm_passes.ir import Expr
from tvm_passes.versions.host import INT32_MAX

_LONGEST_STRIDE = 2**16  # between lanes, so that a vector spans far less than an int32


class Gathers:
    """Narrows addresses that hold data, with the help of two functions of the `Narrower`.

    `narrow` gives an index in 32 bits or None, and `wide` rewrites a node in its own type.
    """

    def __init__(
        self,
        indices: Indices,
        inlined: Mapping[Var, Expr],
        narrow: Callable[[Expr, Facts, int], Narrow | None],
        wide: Callable[[Expr, Facts], Expr],
    ) -> None:
        self._indices, self._inlined, self._narrow, self._wide = indices, inlined, narrow, wide

    def resolved(self, e: Expr) -> Expr:
        """The value of `e`, if it is a variable whose binding is being inlined."""
        while type(e) is Var and e in self._inlined:
            e = self._inlined[e]
        return e

    def addends(self, e: Expr, facts: Facts) -> tuple[list[Expr], Terms]:
        """Splits a sum into the addends with no 32-bit form, such as data, and the rest's total."""
        wide, total, stack = [], Terms.of(0), [e]
        while stack:
            x = self.resolved(stack.pop())
            if self._narrow(x, facts, WIDEST_VECTOR) is not None:
                total += facts.terms(x)
            elif type(x) is prim.Add:
                stack += [x.b, x.a]
            elif type(x) is prim.Sub and self._narrow(x.b, facts, WIDEST_VECTOR) is not None:
                total -= facts.terms(x.b)
                stack.append(x.a)
            else:
                wide.append(x)
        return wide, total

    def address(self, e: Expr, capacity: Terms, facts: Facts) -> Narrow:
        """The address `e` in 32 bits. Raises TooWide if it has no such form.

        A valid address is below `capacity`, and the host checks that this fits 32 bits. So the
        address can be summed modulo 2**32, however large its parts are.
        """
        e = self.resolved(e)
        if not ir.dtype_of(e).startswith("int64"):
            raise TooWide
        if type(e) is prim.Ramp and max(map(abs, facts.bounds(e.stride))) < _LONGEST_STRIDE:
            base = self.address(e.base, capacity, facts)
            stride = ir.cast("int32", self._wide(e.stride, facts))
            return Narrow(prim.Ramp(base.expr, stride, e.lanes), base.magnitude, (base,))
        if ir.lanes_of(ir.dtype_of(e)) != 1:
            raise TooWide
        data, total = self.addends(e, facts)
        rest = self._indices.sum(total, facts, WIDEST_VECTOR)
        # Bounds the data's part, which is the address minus the rest.
        size = capacity + rest.magnitude
        if not data or max(size.interval[0], *size.items.values(), 0) > INT32_MAX:
            raise TooWide
        parts = [rest]
        words = functools.reduce(prim.Add, (self._low_word(x, parts, facts) for x in data))
        low = prim.Cast("int32", words)
        return Narrow(prim.Add(low, rest.expr) if total else low, size, tuple(parts))

    def _low_word(self, e: Expr, parts: list[Narrow], facts: Facts) -> Expr:
        """`e` modulo 2^32. Only sums and products can be computed from their operands' low bits."""
        e = self.resolved(e)
        if type(e) is prim.IntImm:
            return ir.const(e.value % 2**32, "uint32")
        if (index := self._narrow(e, facts, WIDEST_VECTOR)) is not None:
            parts.append(index)
            return ir.cast("uint32", index.expr)
        if type(e) in (prim.Add, prim.Sub, prim.Mul):
            return type(e)(self._low_word(e.a, parts, facts), self._low_word(e.b, parts, facts))
        is_widening = type(e) is prim.Cast and ir.is_integer(ir.dtype_of(e.value))
        return ir.cast("uint32", self._wide(e.value if is_widening else e, facts))
