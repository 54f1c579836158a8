"""Finds the kernel launches in a function's host code."""

from collections.abc import Callable

from tvm import tirx
from tvm.ir import Var

from tvm_passes import ir
from tvm_passes.analysis.facts import Facts
from tvm_passes.ir import Stmt
from tvm_passes.rewriting.passes import Transform
from tvm_passes.rewriting.walk import Mutator, with_parts

# Attributes at the top of a kernel's body, which mark its 32-bit and its 64-bit version.
NARROWED = "tvm_passes.narrowed"
FALLBACK = "tvm_passes.fallback"


class Finder(Mutator):
    """Calls `replace` with each launch in host code."""

    def __init__(self, replace: Callable[[Stmt, Facts], Stmt]) -> None:
        self._replace = replace

    def stmt(self, s: Stmt, facts: Facts) -> Stmt:
        if ir.is_thread_scope(s):
            return self._replace(s, facts)
        if type(s) is tirx.AttrStmt and s.attr_key in ("target", "device_scope"):
            return s  # device code that the user has marked out
        return self.inside_stmt(s, facts)

    def function(self, func: tirx.PrimFunc, facts: Facts) -> tirx.PrimFunc:
        return super().function(func, facts) if has_host_code(func) else func


def has_host_code(func: tirx.PrimFunc) -> bool:
    """False if the whole function runs on the device."""
    target = func.attrs.get("target")
    return target is None or target.host is not None


def host_statements(s: Stmt) -> list[Stmt]:
    """Each statement of the host code under `s`. A launch is one, but those inside it are not."""
    inner = () if ir.thread_tag(s) else ir.parts(s)[1]
    return [s, *(found for part in inner for found in host_statements(part))]


def for_each_launch(replace: Callable[[Stmt, Facts], Stmt]) -> Transform:
    """A transform that calls `replace` with each launch and the host's facts at that point."""
    return Finder(replace).function


def free_variables(launch: Stmt) -> list[Var]:
    """The variables that a kernel takes from the host."""
    return list(tirx.analysis.undefined_vars(launch))


def marked(launch: Stmt, mark: str) -> Stmt:
    zero = ir.const(0, "int32")
    return with_parts(launch, [launch.value], [tirx.AttrStmt(zero, mark, zero, launch.body)])


def has_mark(root: Stmt, mark: str) -> bool:
    """Whether the first launch under `root` carries `mark`."""
    launch = next(filter(ir.is_thread_scope, ir.substatements(root)), None)
    inside = () if launch is None else ir.substatements(launch)
    return any(type(s) is tirx.AttrStmt and s.attr_key == mark for s in inside)
