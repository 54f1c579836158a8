"""Makes builds that skip a kernel's first versions, so that the later ones can be tested.

An input that reaches a 64-bit version by itself is too large to test. Only the host's guards change
in such a build, so its kernels are the ones that users get.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar

import tvm
from tvm.ir.transform import Pass, PassContext

from tvm_passes.analysis.facts import Facts
from tvm_passes.ir import Stmt
from tvm_passes.rewriting.passes import PREFIX, prim_funcs, with_functions
from tvm_passes.rewriting.walk import Mutator
from tvm_passes.versions.choice import first_version, without_first

_count: ContextVar[int] = ContextVar("tvm_passes.versions_skipped", default=0)


@contextmanager
def skipping(count: int) -> Iterator[None]:
    """Builds inside never launch a kernel's first `count` versions, unless one is its last."""
    token = _count.set(count)
    try:
        yield
    finally:
        _count.reset(token)


class _Skipper(Mutator):
    def stmt(self, s: Stmt, facts: Facts) -> Stmt:
        if first_version(s, facts) is None:
            return self.inside_stmt(s, facts)
        for _ in range(_count.get()):
            s = without_first(s, facts)
        return s


def skip_versions() -> Pass:
    """A pass for host code whose kernels have been split off. It changes nothing unless asked."""

    def run(mod: tvm.IRModule, _: PassContext) -> tvm.IRModule:
        if not _count.get():
            return mod
        hosts = ((g, f) for g, f in prim_funcs(mod) if "tirx.is_global_func" not in f.attrs)
        return with_functions(mod, {g: _Skipper().function(f, Facts.at_entry(f)) for g, f in hosts})

    return tvm.transform.module_pass(run, opt_level=0, name=PREFIX + "SkipVersions")
