"""Keeps LowerIntrin from reasoning about the host's guards, which takes it seconds for a long one.

It simplifies each check of a guard again as it enters the next. For the length of that pass, the
branches of a guard are calls that it knows nothing about.
"""

import tvm
import tvm_ffi
from tvm import tirx
from tvm.ir import Call

from tvm_passes import ir
from tvm_passes.ir import Expr

_BRANCH = "tvm_passes.guard_branch"  # with the operands of an if_then_else
tvm.ir.register_op_attr(_BRANCH, "TCallEffectKind", tirx.CallEffectKind.Opaque.value)


def _renamed(call: Expr, old: str, new: str) -> Expr:
    return ir.call(new, call.args, ir.dtype_of(call)) if ir.op_name(call) == old else call


def disguise_guards(func: tirx.PrimFunc) -> tirx.PrimFunc:
    def disguised(call: Expr) -> Expr:
        if ir.op_name(call) != ir.PREFER:
            return call
        return tvm_ffi.structural_map(call, (Call, lambda e: _renamed(e, ir.IF_THEN_ELSE, _BRANCH)))

    return ir.map_nodes(func, Call, disguised)


def undisguised(call: Expr) -> Expr:
    return _renamed(call, _BRANCH, ir.IF_THEN_ELSE)
