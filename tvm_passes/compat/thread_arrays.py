"""Moves arrays in local and shared memory into the kernels that use them.

TVM's scans declare their local variables just before a launch. TVM then allocates them once, on the
host, and passes their addresses to the kernel, so all of its threads would share them.
"""

from tvm import tirx
from tvm.ir import Var

from tvm_passes import ir
from tvm_passes.analysis.facts import Facts
from tvm_passes.ir import Stmt
from tvm_passes.rewriting.walk import with_bodies
from tvm_passes.versions.launches import free_variables, has_host_code, host_statements


def move_into_kernels(func: tirx.PrimFunc, facts: Facts) -> tirx.PrimFunc:
    if facts.target_kind != "cuda" or not has_host_code(func):
        return func
    host = host_statements(func.body)
    allocations = (s for s in host if type(s) is tirx.AllocBuffer)
    stray = {s.buffer: s for s in allocations if s.buffer.scope() != "global"}
    for s in host if stray else ():
        if not ir.parts(s)[1] and type(s) is not tirx.AllocBuffer:  # the host uses these itself
            for var in free_variables(s):
                stray.pop(var, None)
        for load in ir.loads(*ir.parts(s)[0]):
            stray.pop(load.source, None)

    def moved(s: Stmt) -> Stmt:
        if type(s) is tirx.AllocBuffer and s.buffer in stray:
            return ir.no_op()
        if not ir.is_thread_scope(s):
            return with_bodies(s, list(map(moved, ir.parts(s)[1])))
        own = {var: Var(var.name, var.ty) for var in free_variables(s) if var in stray}
        launch = with_bodies(s, [ir.seq([*(stray[var] for var in own), s.body])]) if own else s
        return ir.substitute(launch, own)

    return ir.with_body(func, moved(func.body)) if stray else func
