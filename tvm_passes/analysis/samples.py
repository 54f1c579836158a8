"""A few sets of values that satisfy a scope's facts, to refute a claim without trying to prove it.

A sample can only save a question. No answer that a rule relies on comes from one.
"""

import operator
from collections.abc import Callable, Iterable

from tvm_passes.analysis.terms import Atom, Terms

# Each plan describes one sample. Its first tuple has the values that the sizes take in turn, as far
# as the facts allow. Its second says, for each loop in turn, whether it is at its last iteration or
# its first. Most sizes are multiples of any vector's width, so that they satisfy a version's
# conditions.
_PLANS: tuple[tuple[tuple[int, ...], tuple[bool, ...]], ...] = (
    ((3 << 12,), (True,)),
    ((0,), (False,)),
    ((3 << 12,), (False,)),
    ((3 << 48,), (True,)),
    ((1,), (True,)),
    ((48, 3 << 16), (True, False)),
    ((3 << 16, 48), (False, True)),
    ((1031, 7, 263), (True,)),
    ((-5,), (False,)),
    ((-5, 4099, 4099), (False,)),
    ((4099, -5), (False,)),
    ((3 << 48, 0), (True,)),
    ((1, 3 << 48), (True,)),
)
_OPERATIONS: dict[str, Callable[[int, int], int]] = {
    "div": operator.floordiv, "mod": operator.mod, "min": min, "max": max,
}  # fmt: skip


class _Sample:
    """Gives each variable a value when it is first needed."""

    def __init__(self, facts: dict[Atom | None, list[Terms]], plan: int) -> None:
        self._facts, self._values = facts, dict[Atom, int]()
        self._sizes, self._last = _PLANS[plan]

    def value(self, value: Terms) -> int:
        total, known = 0, self._values
        for monomial, c in value.items.items():
            for atom in monomial:
                if (x := known.get(atom)) is None:
                    x = known[atom] = self._atom(atom)
                c *= x
            total += c
        return total

    def _atom(self, atom: Atom) -> int:
        if atom.args:
            return _OPERATIONS[atom.kind](*map(self.value, atom.args))
        lo, hi = atom.lo, atom.hi
        for fact in self._facts.get(atom, ()):
            scale, rest = fact.split(atom)
            if scale.lead is not atom and (c := self.value(scale)):
                limit = self.value(rest) // abs(c)
                lo, hi = (max(lo, -limit), hi) if c > 0 else (lo, min(hi, limit))
        if atom.level == 0:
            wanted = self._sizes[len(self._values) % len(self._sizes)]
        else:
            wanted = hi if self._last[atom.level % len(self._last)] else lo
        return min(max(wanted, lo), max(hi, atom.lo), atom.hi)


class Samples:
    """The samples of one scope. A plan that cannot satisfy the facts gives none."""

    def __init__(self, facts: Iterable[Terms]) -> None:
        self._all = list(facts)
        self._by_lead: dict[Atom | None, list[Terms]] = {}
        for fact in self._all:
            self._by_lead.setdefault(fact.lead, []).append(fact)
        self._made: dict[int, _Sample | None] = {}

    def has_negative(self, value: Terms) -> bool:
        for plan in range(len(_PLANS)):
            try:
                if (sample := self._sample(plan)) is not None and sample.value(value) < 0:
                    return True
            except ZeroDivisionError:  # the program never gets here with these values
                continue
        return False

    def _sample(self, plan: int) -> _Sample | None:
        if plan not in self._made:
            self._made[plan], sample = None, _Sample(self._by_lead, plan)
            if all(sample.value(fact) >= 0 for fact in self._all):
                self._made[plan] = sample
        return self._made[plan]
