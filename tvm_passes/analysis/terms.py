"""Integer expressions as sums of products. Exact arithmetic on Python integers, without TVM."""

from __future__ import annotations

import itertools
import math
import operator
from collections.abc import Iterator
from typing import Any, Literal

Interval = tuple[int, int]
Kind = Literal["var", "div", "mod", "min", "max", "opaque"]

_serials = itertools.count()


class Atom:
    """A factor that is no sum or product. Two atoms are equal only if they are one object.

    `div` and `mod` round down. `level` is 0 for what depends on a function's arguments alone, and
    grows with each variable that the function defines, so sorting by `rank` puts an atom after its
    operands and an inner loop's variable after an outer one's.

    An atom with no operands may have `choices`. It then equals one of them, such as an arm of a
    select, or if it `wraps`, one of them wrapped to its type. They show what divides the atom.
    """

    __slots__ = (
        "args", "choices", "data", "dtype", "expr", "hi", "kind", "level", "lo", "rank", "terms",
        "volatile", "wraps",
    )  # fmt: skip

    def __init__(
        self,
        kind: Kind,
        dtype: str,
        interval: Interval,
        *,
        args: tuple[Terms, ...] = (),
        level: int = 0,
        expr: Any = None,
        data: bool = False,
        volatile: bool = False,
        choices: tuple[Terms, ...] = (),
        wraps: bool = False,
    ) -> None:
        inner = [atom for arg in args for atom in arg.atoms()]
        self.kind, self.dtype, self.args, self.expr = kind, dtype, args, expr
        self.lo, self.hi = interval
        self.data, self.choices, self.wraps = data, choices, wraps
        # A volatile atom reads memory, so it may have another value in the next statement.
        self.volatile: bool = volatile or any(atom.volatile for atom in inner)
        self.level: int = max([level, *(atom.level for atom in inner)])
        self.rank: int = (self.level << 48) + next(_serials)
        self.terms = Terms({(self,): 1})

    def __repr__(self) -> str:
        return f"{self.kind}{self.args}" if self.args else str(self.expr)


Monomial = tuple[Atom, ...]  # by falling rank; an atom may repeat


_rank = operator.attrgetter("rank")


def monomial_order(monomial: Monomial) -> list[int]:
    return [atom.rank for atom in monomial]


def _times(a: Monomial, b: Monomial) -> Monomial:
    return tuple(sorted(a + b, key=_rank, reverse=True)) if a and b else a or b


def _without(monomial: Monomial, factors: Monomial) -> Monomial | None:
    rest = list(monomial)
    for atom in factors:
        if atom not in rest:
            return None
        rest.remove(atom)
    return tuple(rest)


class Terms:
    """An immutable polynomial over atoms: a map from monomial to non-zero coefficient."""

    __slots__ = ("_hash", "_interval", "items")

    def __init__(self, items: dict[Monomial, int]) -> None:
        self.items = items
        self._hash: int | None = None
        self._interval: Interval | None = None

    @staticmethod
    def of(value: Terms | int) -> Terms:
        return value if isinstance(value, Terms) else Terms({(): value} if value else {})

    def __hash__(self) -> int:
        if self._hash is None:
            self._hash = hash(frozenset(self.items.items()))
        return self._hash

    def __eq__(self, other: object) -> bool:
        if isinstance(other, int):
            return self.items == ({(): other} if other else {})
        return isinstance(other, Terms) and self.items == other.items

    def __len__(self) -> int:
        return len(self.items)

    def __repr__(self) -> str:
        products = ("*".join(map(str, [c, *m])) for m, c in self.items.items())
        return " + ".join(products) or "0"

    def __add__(self, other: Terms | int) -> Terms:
        return self._plus(other, 1)

    def __sub__(self, other: Terms | int) -> Terms:
        return self._plus(other, -1)

    def __neg__(self) -> Terms:
        return self * -1

    def _plus(self, other: Terms | int, scale: int) -> Terms:
        if not other:
            return self
        addends = {(): other} if isinstance(other, int) else other.items
        items = self.items.copy()
        for monomial, c in addends.items():
            if total := items.get(monomial, 0) + c * scale:
                items[monomial] = total
            else:
                del items[monomial]
        return Terms(items)

    def __mul__(self, other: Terms | int) -> Terms:
        if isinstance(other, int):
            if other == 1:
                return self
            return Terms({m: c * other for m, c in self.items.items()} if other else {})
        if len(self.items) == 1 and () in self.items:
            return other * self.items[()]
        items: dict[Monomial, int] = {}
        for m, c in self.items.items():
            for n, d in other.items.items():
                product = _times(m, n)
                items[product] = items.get(product, 0) + c * d
        return Terms({m: c for m, c in items.items() if c})

    @property
    def offset(self) -> int:
        """The constant term."""
        return self.items.get((), 0)

    @property
    def constant(self) -> int | None:
        """The value, if there is no atom."""
        return None if any(self.items) else self.offset

    @property
    def atom(self) -> Atom | None:
        """The atom, if these terms are a single atom with the coefficient 1."""
        if len(self.items) == 1:
            ((monomial, c),) = self.items.items()
            if c == 1 and len(monomial) == 1:
                return monomial[0]
        return None

    @property
    def content(self) -> int:
        """The greatest common divisor of the coefficients."""
        return math.gcd(*self.items.values())

    def atoms(self) -> list[Atom]:
        """The atoms of the monomials, by falling rank."""
        return sorted({a for m in self.items for a in m}, key=_rank, reverse=True)

    def nested_atoms(self) -> Iterator[Atom]:
        """Each atom once, those in other atoms' operands too."""
        seen: set[Atom] = set()
        stack = self.atoms()
        while stack:
            if (atom := stack.pop()) not in seen:
                seen.add(atom)
                yield atom
                stack += [a for arg in atom.args for a in arg.atoms()]

    @property
    def lead(self) -> Atom | None:
        """The atom of the highest rank."""
        return max([m[0] for m in self.items if m], key=_rank, default=None)

    @property
    def interval(self) -> Interval:
        """Bounds that follow from those of the atoms."""
        if self._interval is None:
            lo = hi = 0
            for monomial, c in self.items.items():
                low = high = c
                for atom in monomial:
                    if atom.lo >= 0:  # nearly every atom, and then each end has one candidate
                        low *= atom.lo if low >= 0 else atom.hi
                        high *= atom.hi if high >= 0 else atom.lo
                    else:
                        corners = (low * atom.lo, low * atom.hi, high * atom.lo, high * atom.hi)
                        low, high = min(corners), max(corners)
                lo, hi = lo + low, hi + high
            self._interval = lo, hi
        return self._interval

    @property
    def magnitude(self) -> int:
        """A bound on the size of every partial sum and product, in any order of evaluation."""
        return sum(
            abs(c) * math.prod(max(-a.lo, a.hi, 1) for a in monomial)
            for monomial, c in self.items.items()
        )

    def split(self, atom: Atom) -> tuple[Terms, Terms]:
        """(a, b) such that this is a * atom + b, and b has no factor `atom`."""
        a, b = {}, {}
        for monomial, c in self.items.items():
            if atom in monomial:
                at = monomial.index(atom)
                a[monomial[:at] + monomial[at + 1 :]] = c
            else:
                b[monomial] = c
        return Terms(a), Terms(b)

    def divide(self, divisor: Terms | int) -> tuple[Terms, Terms]:
        """(q, r) such that this is q * divisor + r, by long division.

        No term of r is a whole multiple of the divisor's leading term.
        """
        divisor = Terms.of(divisor)
        if not divisor:
            return divisor, self
        lead = max(divisor.items, key=monomial_order)
        scale = divisor.items[lead]
        quotient: dict[Monomial, int] = {}
        remainder: dict[Monomial, int] = {}
        rest = dict(self.items)
        tail = [(m, c) for m, c in divisor.items.items() if m != lead]
        while rest:
            monomial = max(rest, key=monomial_order) if tail else next(iter(rest))
            if not (c := rest.pop(monomial)):
                continue
            factor = None if c % scale else _without(monomial, lead)
            if factor is None:
                remainder[monomial] = c
                continue
            quotient[factor] = c // scale
            for m, d in tail:
                product = _times(factor, m)
                rest[product] = rest.get(product, 0) - c // scale * d
        return Terms(quotient), Terms(remainder)

    def over(self, divisor: Terms | int) -> Terms | None:
        """The quotient, if `divisor` divides this as a polynomial."""
        quotient, remainder = self.divide(divisor)
        return None if remainder else quotient
