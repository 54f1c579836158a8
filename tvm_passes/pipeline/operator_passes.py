"""Gives Relax our definitions of operators, inside `pass_context()`."""

from tvm import IRModule
from tvm.ir.transform import Pass, PassContext, module_pass
from tvm.target import Target

from tvm_passes.compat import legalizers, relax_hooks
from tvm_passes.options import protects_data
from tvm_passes.rewriting.passes import ANY_TARGET, PREFIX


def _is_on() -> bool:
    target = Target.current(allow_none=True)
    return protects_data() and (target and target.kind.name) in ANY_TARGET


def _define_dispatched() -> Pass:
    from tvm_passes.graph import operators

    def run(mod: IRModule, _: PassContext) -> IRModule:
        return operators.define_dispatched(mod) if _is_on() else mod

    return module_pass(run, opt_level=0, name=PREFIX + "DefineOperators")


def join_relax_pipelines() -> None:
    from tvm import relax

    from tvm_passes.graph import operators  # which imports Relax

    operators.register_reducers()
    for name, definition in operators.DEFINITIONS.items():
        legalizers.override(name, definition, _is_on)
    for dispatcher in ("DispatchSampling", "DispatchSortScan"):
        relax_hooks.run_before(_define_dispatched, dispatcher, relax.backend)
