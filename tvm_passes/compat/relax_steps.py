"""Mends the steps of Relax's lowering that go wrong before any TIR pass runs.

Each replacement stays installed, and does as stock does outside `pass_context()`.
"""

from collections.abc import Callable, Collection
from typing import Any

import tvm
from tvm import te

from tvm_passes import intrinsics, ir
from tvm_passes.analysis.constants import FORMATS
from tvm_passes.options import protects_data

Legaliser = Callable[[Any, Any], Any]
_OVERRIDING = 11  # the level of an attribute that replaces TVM's own


def install() -> None:
    _replace("floor_mod", FORMATS, _exactly("floor_mod", intrinsics.floor_mod))
    _replace("floor_divide", FORMATS, _exactly("floor_divide", intrinsics.floor_divide))
    for name in ("power", "log_add_exp", "isnan", "isinf", "isfinite"):
        _replace(name, ["bfloat16"], _in_float32)


def _replace(name: str, dtypes: Collection[str], ours: Legaliser) -> None:
    """Legalise an operator with `ours` where its first operand has one of these types."""
    stock = tvm.ir.Op.get(f"relax.{name}").get_attr("FLegalize")

    def legalise(builder: Any, call: Any) -> Any:
        applies = protects_data() and str(call.args[0].ty.dtype) in dtypes
        return (ours if applies else stock)(builder, call)

    tvm.ir.register_op_attr(f"relax.{name}", "FLegalize", legalise, _OVERRIDING)


def _in_float32(_builder: Any, call: Any) -> Any:
    """For the operators that TVM refuses to write in bfloat16."""
    astype = tvm.relax.op.astype
    result = tvm.ir.Call(call.op, [astype(x, "float32") for x in call.args])
    return result if str(call.ty.dtype) == "bool" else astype(result, "bfloat16")


def _exactly(name: str, operation: intrinsics.Intrinsic) -> Legaliser:
    """Legalises with `operation`. TVM's own `a - floor(a / b) * b` gives 64 for 1e9 % 7."""
    from tvm.relax.transform.legalize_ops.binary import _binary

    def compute(a: Any, b: Any) -> Any:
        if not any(isinstance(x, te.Tensor) for x in (a, b)):
            return operation(a, b)
        shapes = tvm.topi.atan2(a, b)  # used only to broadcast: nothing folds its operands
        axes = [axis.var for axis in shapes.op.axis]
        value = operation(*shapes.op.body[0].args)
        return te.compute(
            shapes.shape,
            lambda *at: ir.substitute(value, dict(zip(axes, at, strict=True))),
            f"T_{name}",
            shapes.op.tag,
        )

    compute.__name__ = name  # which names the kernel
    return _binary(compute)
