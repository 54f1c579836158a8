"""Lists the versions of a function's kernels, with their conditions in words."""

import dataclasses
from collections.abc import Mapping

from tvm import tirx
from tvm.ir import Var, prim

from tvm_passes import ir
from tvm_passes.analysis.facts import Facts
from tvm_passes.ir import Expr, Stmt
from tvm_passes.ir.text import text_of
from tvm_passes.versions.choice import checks_in
from tvm_passes.versions.conditions import ADDRESS


@dataclasses.dataclass(frozen=True)
class Listed:
    kernel: str
    launch: int
    """Versions of one kernel have the same number. The first whose conditions hold runs."""
    conditions: list[str]


class _Lister:
    def __init__(self, host: tirx.PrimFunc, names: Mapping[str, str]) -> None:
        self._facts, self._names = Facts.at_entry(host), names
        self._values: dict[Var, Expr] = {}
        self._launches = 0
        self.found: list[Listed] = []

    def visit(self, s: Stmt, checks: list[Expr], launch: int | None) -> None:
        if type(s) is tirx.Bind:
            self._values[s.var] = ir.substitute(s.value, self._values)
        elif (kernel := ir.launched_kernel(s)) is not None:
            number = self._next_launch() if launch is None else launch
            self.found.append(Listed(kernel, number, self._words(checks)))
        elif type(s) is tirx.IfThenElse:
            guard = ir.substitute(s.condition, self._values)
            is_choice = ir.op_name(guard) == ir.PREFER
            if is_choice and launch is None:
                launch = self._next_launch()
            self.visit(s.then_case, [*checks, *(c.check for c in checks_in(guard))], launch)
            if s.else_case is not None:
                self.visit(s.else_case, checks if is_choice else [*checks, prim.Not(guard)], launch)
        else:
            for body in ir.parts(s)[1]:
                self.visit(body, checks, launch)

    def _next_launch(self) -> int:
        self._launches += 1
        return self._launches

    def _words(self, checks: list[Expr]) -> list[str]:
        """The checks in words, without those that the others imply."""
        kept = list(checks)
        for check in checks:
            others = [other for other in kept if other is not check]
            facts = self._facts
            for other in others:
                facts = facts.assuming(other)
            if facts.decide(check):
                kept = others
        return list(dict.fromkeys(text_of(check, self._special) for check in kept))

    def _special(self, e: Expr) -> str | None:
        if type(e) is Var:
            return self._names.get(e.name)
        is_mask = type(e) is prim.EQ and type(e.a) is prim.BitwiseAnd
        if is_mask and ir.op_name(address := ir.unkept(e.a.a)) == ADDRESS:
            return f"{ir.variables(address)[0].name} is {ir.unkept(e.a.b).value + 1}-byte aligned"
        return None


def versions_in(host: tirx.PrimFunc, names: Mapping[str, str]) -> list[Listed]:
    """The versions in host code after SplitHostDevice. `names` may rename its sizes."""
    lister = _Lister(host, names)
    lister.visit(host.body, [], None)
    return lister.found
