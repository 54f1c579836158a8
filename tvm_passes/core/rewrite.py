"""Rules, and the rewriter that applies them."""

import dataclasses
from collections.abc import Callable, Iterable
from typing import Any

from tvm import tirx

from tvm_passes.core import ir, record
from tvm_passes.core.facts import Facts
from tvm_passes.core.ir import Expr, Stmt
from tvm_passes.core.walk import Mutator

MOST_NESTED_REWRITES = 24  # of a replacement's replacement; simplifying rules end long before


@dataclasses.dataclass(frozen=True)
class Rule:
    """A function from a node and the facts at that point to a replacement, or None."""

    apply: Callable[[Any, Facts], Any]
    nodes: tuple[type, ...]
    once: bool

    @property
    def name(self) -> str:
        return self.apply.__name__

    def __call__(self, node: Any, facts: Facts) -> Any:
        return self.apply(node, facts)


def rule(*nodes: type, once: bool = False) -> Callable[[Callable[[Any, Facts], Any]], Rule]:
    """Make a rule for these kinds of expression or statement. Its docstring is its identity.

    A replacement is rewritten in turn, unless the rule is an expansion that runs `once`.
    """
    return lambda apply: Rule(apply, nodes, once)


class Rewriter(Mutator):
    """Applies rules bottom-up until none fires. Rules see only pure expressions."""

    def __init__(self, rules: Iterable[Rule]) -> None:
        self._rules: dict[type, list[Rule]] = {}
        for r in rules:
            for node in r.nodes:
                self._rules.setdefault(node, []).append(r)
        self._on_exprs = not all(issubclass(node, tirx.Stmt) for node in self._rules)
        self._nesting = 0
        # Each entry holds its node, so that no other node can take the handle.
        self._done: dict[tuple[int, Facts], tuple[Expr, Expr]] = {}
        self._inert: dict[int, Expr] = {}  # no rule is for any node in these, in any scope
        self._offers = 0

    def expr(self, e: Expr, facts: Facts) -> Expr:
        handle = e.__chandle__()
        if handle in self._inert or not self._on_exprs:
            return e
        if (done := self._done.get((handle, facts))) is not None:
            self._offers += 1
            return done[0]
        offers = self._offers
        result = self.inside_expr(e, facts)
        if type(result) in self._rules:
            self._offers += 1
            if facts.is_pure(result):
                result = self._apply(result, facts, self.expr)
        if offers == self._offers:
            self._inert[handle] = e
        else:
            self._done[handle, facts] = result, e
            self._done[result.__chandle__(), facts] = result, result
        return result

    def stmt(self, s: Stmt, facts: Facts) -> Stmt:
        if type(s) is tirx.Bind:
            self._done.clear()  # an unrolled copy may give the same variable another value
        result = self.inside_stmt(s, facts)
        if type(result) in self._rules and all(map(facts.is_pure, ir.parts(result)[0])):
            return self._apply(result, facts, self.stmt)
        return result

    def _apply(self, node: Any, facts: Facts, again: Callable[[Any, Facts], Any]) -> Any:
        if self._nesting >= MOST_NESTED_REWRITES:
            return node
        for r in self._rules[type(node)]:
            if (replacement := r.apply(node, facts)) is not None:
                record.fired(r.name)
                if r.once:
                    return replacement
                self._nesting += 1
                replacement = again(replacement, facts)
                self._nesting -= 1
                return replacement
        return node


def rewrite(func: tirx.PrimFunc, facts: Facts, rules: Iterable[Rule]) -> tirx.PrimFunc:
    return Rewriter(rules).function(func, facts)
