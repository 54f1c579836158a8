"""The ways to write a definition: from TVM's own with one thing changed, or from a formula."""

import dataclasses
from collections.abc import Callable, Sequence
from typing import Any

import tvm
from tvm import relax, te, tirx, topi
from tvm.ir import prim
from tvm.relax.utils import gen_call_tir_inputs
from tvm.target import Target

from tvm_passes import ir
from tvm_passes.analysis.constants import HALVES
from tvm_passes.ir import Expr

Builder = Any  # a `relax.BlockBuilder`, or an `Adapted` one
Compute = Callable[..., Any]  # from TE tensors to TE tensors
Legaliser = Callable[[Builder, Expr], Expr]
Definition = Callable[[Builder, Expr, Legaliser], Expr]
"""Takes a call and TVM's legaliser. Operators in its result are legalised in turn."""


def type_of(tensor: Any) -> str:
    """The element type of a Relax or TE tensor."""
    return str(tensor.dtype if isinstance(tensor, te.Tensor) else tensor.ty.dtype)


def is_for_gpu() -> bool:
    target = Target.current(allow_none=True)
    return target is not None and "gpu" in target.keys


def result_types(call: Expr) -> list[relax.TensorType]:
    return list(call.ty.fields) if isinstance(call.ty, tvm.ir.TupleType) else [call.ty]


def with_arguments(call: Expr, *arguments: Expr) -> Expr:
    return tvm.ir.Call(call.op, list(arguments), call.attrs)


def scalar_value(e: Expr) -> float | None:
    """The value of a number, or of a constant tensor with no axes."""
    if type(e) in (prim.IntImm, prim.FloatImm):
        return e.value
    is_scalar = isinstance(e, tvm.ir.GenericConst) and e.ty.ndim == 0
    return e.value.numpy().item() if is_scalar else None


@dataclasses.dataclass(frozen=True)
class Adapted:
    """A builder for a legaliser that calls `call_te`. It changes what is computed there."""

    builder: Builder
    change: Callable[[Compute], Compute] = lambda compute: compute
    edit: Callable[[tirx.PrimFunc], tirx.PrimFunc] = lambda func: func

    def __getattr__(self, name: str) -> Any:
        return getattr(self.builder, name)

    def call_te(self, compute: Compute, *args: Any, **kwargs: Any) -> Expr:
        name = kwargs.pop("primfunc_name_hint", compute.__name__)
        func, arguments, types = gen_call_tir_inputs(self.change(compute), *args, **kwargs)
        return relax.call_tir(self.builder.add_func(self.edit(func), name), arguments, types)


def widened(x: Any) -> Any:
    """A 16-bit tensor or scalar as float32. Anything else stays as it is."""
    if isinstance(x, te.Tensor):
        return topi.cast(x, "float32") if type_of(x) in HALVES else x
    if tvm.ir.is_prim_expr(x) and ir.dtype_of(x) in HALVES:
        return (
            prim.FloatImm("float32", x.value) if type(x) is prim.FloatImm else x.astype("float32")
        )
    return x


def has_halves(call: Expr) -> bool:
    types = [*(x.ty for x in call.args), *result_types(call)]
    return any(isinstance(ty, relax.TensorType) and str(ty.dtype) in HALVES for ty in types)


def computing_in_float32(builder: Builder, call: Expr) -> Builder:
    """A builder whose kernel widens its 16-bit operands, and rounds only its results."""

    def change(compute: Compute) -> Compute:
        def in_float32(*args: Any, **kwargs: Any) -> list[te.Tensor]:
            results = compute(*map(widened, args), **{k: widened(x) for k, x in kwargs.items()})
            results = [results] if isinstance(results, te.Tensor) else results
            pairs = zip(results, (str(ty.dtype) for ty in result_types(call)), strict=True)
            return [x if type_of(x) == dtype else topi.cast(x, dtype) for x, dtype in pairs]

        return in_float32

    return Adapted(builder, change) if has_halves(call) else builder


def in_float32(builder: Builder, call: Expr, stock: Legaliser) -> Expr:
    """TVM's definition, with every step in float32 where it would be in a 16-bit type."""
    return stock(computing_in_float32(builder, call), call)


def between_casts(builder: Builder, call: Expr, stock: Legaliser) -> Expr:
    """Like `in_float32`, but the casts are operators of their own.

    That suits a kernel that is written as loops. A cast cannot be inlined there, and Relax
    allocates its result more safely than the kernel would.
    """
    if not has_halves(call):
        return stock(builder, call)

    def wide(x: Expr) -> Expr:
        is_half = isinstance(x.ty, relax.TensorType) and type_of(x) in HALVES
        return relax.op.astype(x, "float32") if is_half else x

    result = builder.emit(with_arguments(call, *map(wide, call.args)))
    if not isinstance(call.ty, tvm.ir.TupleType):
        return converted(result, type_of(call))
    fields = (builder.emit(relax.TupleGetItem(result, k)) for k in range(len(call.ty.fields)))
    return relax.Tuple(list(map(converted, fields, (str(ty.dtype) for ty in call.ty.fields))))


def converted(x: Expr, dtype: str) -> Expr:
    return x if type_of(x) == dtype else relax.op.astype(x, dtype)


def broadcast_cell(x: Any, at: Sequence[Expr]) -> Expr:
    """The cell of a TE tensor or a buffer that broadcasting puts at `at`. A scalar is itself."""
    if tvm.ir.is_prim_expr(x):
        return x
    pairs = zip(at[len(at) - len(x.shape) :], x.shape, strict=True)
    own = [n - 1 if type(n) is prim.IntImm and n.value == 1 else i for i, n in pairs]
    return x(*own) if isinstance(x, te.Tensor) else tirx.BufferLoad(x, own)


def by_element(
    builder: Builder, name: str, formula: Compute, operands: list[Expr], shape: Expr, dtype: str
) -> Expr:
    """A kernel of `formula`, which gets its 16-bit operands as float32."""

    def compute(sizes: list[Expr], *tensors: te.Tensor) -> te.Tensor:
        def element(*at: Expr) -> Expr:
            return ir.cast(dtype, formula(*(widened(broadcast_cell(x, at)) for x in tensors)))

        return te.compute(sizes, element, name)

    return builder.call_te(compute, shape, *operands, primfunc_name_hint=name)
