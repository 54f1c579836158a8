"""TIR that gives NumPy's value where C or LLVM would leave the plain operator undefined.

Nothing here selects: TVM's CUDA printer has no Select for most vector types.
"""

from collections.abc import Callable
from typing import Any

from tvm.ir import Call, Var, prim

from tvm_passes.core import ir
from tvm_passes.core.ir import Expr

Wrapping = Callable[[Any, Expr, Expr], Expr]


def _bits(e: Expr) -> int:
    return int(e.ty.dtype.bits)


def _is_signed(e: Expr) -> bool:
    return ir.dtype_of(e).startswith("int")


def _as(element: str, e: Expr) -> Expr:
    return ir.cast(ir.with_lanes(element, ir.lanes_of(ir.dtype_of(e))), e)


def _unsigned(e: Expr) -> Expr:
    return _as(f"uint{_bits(e)}", e)


def _like(model: Expr, e: Expr) -> Expr:
    return ir.cast(ir.dtype_of(model), e)


def _once(value: Expr, use: Callable[[Expr], Expr]) -> Expr:
    """`use(value)`, where repeating `value` might repeat an effect or compound with nesting."""
    if not any(type(e) in (Call, *ir.DIVISIONS, prim.Let) for e in ir.subexpressions(value)):
        return use(value)
    var = Var("once", value.ty)
    return prim.Let(var, value, use(var))


def wrapping_in_llvm(kind: Any, a: Expr, b: Expr) -> Expr:
    """From 32 bits up, TVM tells LLVM that neither signed nor unsigned arithmetic overflows.

    At twice the width that is true, and LLVM narrows the operation again without the promise.
    """
    bits = _bits(a)
    if bits < 32 or kind is prim.LShift:
        return kind(a, b)
    return _like(a, kind(*(_as(f"int{2 * bits}", _as(f"int{bits}", x)) for x in (a, b))))


def wrapping_in_c(kind: Any, a: Expr, b: Expr) -> Expr:
    """C wraps only unsigned arithmetic, and computes narrow types in `int` without truncating."""
    bits = _bits(a)
    if bits >= 32 or ir.lanes_of(ir.dtype_of(a)) == 1:
        element = f"uint{max(bits, 32)}"
    else:  # each lane is truncated as it is stored, and these cannot overflow an int
        element = f"uint{bits}" if kind is prim.LShift else f"int{bits}"
    return _like(a, kind(_as(element, a), _as(element, b)))


def complement_in_c(a: Expr) -> Expr:
    """`~` would set the bits above an unsigned narrow type's own, and has no vector form."""
    lowest, highest = ir.range_of(ir.dtype_of(a))
    return prim.BitwiseXor(a, ir.const_like(-1 if lowest else highest, a))


def _is_nonzero(e: Expr) -> Expr:
    """1 or 0, for an unsigned `e`."""
    return prim.Min(e, ir.const_like(1, e))


def nonzero(b: Expr) -> Expr:
    """`b`, or 1 in place of 0."""
    one = ir.const_like(1, b)
    if not _is_signed(b):
        return prim.Max(b, one)
    return _once(
        b, lambda b: prim.BitwiseOr(b, prim.BitwiseXor(_like(b, _is_nonzero(_unsigned(b))), one))
    )


def division(kind: Any, a: Expr, b: Expr, wrapping: Wrapping) -> Expr:
    """A truncating quotient or remainder that is 0 for b = 0, and wraps for b = -1.

    For those two it divides by 1, which gives the right remainder, and then multiplies by b.
    """
    zero, one = ir.const_like(0, b), ir.const_like(1, b)

    def unsigned(b: Expr) -> Expr:
        result = kind(a, nonzero(b))
        return result if kind is prim.Mod else prim.Mul(result, _is_nonzero(b))

    def signed(b: Expr) -> Expr:
        magnitude = prim.BitwiseXor(b, prim.RShift(b, ir.const_like(_bits(b) - 1, b)))
        usual = prim.Min(magnitude, one)  # 0 for 0 and -1, or else 1
        mask = prim.Sub(zero, usual)
        result = kind(a, prim.BitwiseOr(prim.BitwiseAnd(b, mask), prim.BitwiseXor(usual, one)))
        if kind is prim.Mod:
            return result
        return wrapping(
            prim.Mul, result, prim.BitwiseOr(prim.BitwiseAnd(b, prim.Sub(usual, one)), usual)
        )

    return _once(b, signed if _is_signed(b) else unsigned)


def shift(kind: Any, a: Expr, count: Expr, wrapping: Wrapping) -> Expr:
    """A shift that moves every bit out when the count is negative, or the width or more."""
    last = _bits(a) - 1
    if kind is prim.RShift and _is_signed(a):
        count = _unsigned(count)
        return kind(a, _like(a, prim.Min(count, ir.const_like(last, count))))

    def masked(count: Expr) -> Expr:
        low = prim.BitwiseAnd(count, ir.const_like(last, count))
        too_far = _like(a, _is_nonzero(_unsigned(prim.BitwiseXor(count, low))))
        moved = wrapping(kind, a, low) if kind is prim.LShift else kind(a, low)
        return prim.Mul(moved, prim.BitwiseXor(too_far, ir.const_like(1, a)))

    return _once(count, masked)


def rounded_to_bf16(x: Expr) -> Expr:
    """The float32 nearest to `x` that bfloat16 holds, with ties to even."""
    dtype = ir.dtype_of(x)
    word = ir.with_lanes("uint32", ir.lanes_of(dtype))
    var = Var("unrounded", x.ty)
    bits = ir.call("tirx.reinterpret", [var], word)
    sign = prim.BitwiseAnd(bits, ir.const(0x80000000, word))
    # Past the infinity lie the NaNs. Made one quiet NaN, they can round neither down nor over.
    magnitude = prim.BitwiseXor(bits, sign)
    infinity = ir.const(0x7F800000, word)
    is_nan = _is_nonzero(prim.Sub(prim.Max(magnitude, infinity), infinity))
    magnitude = prim.Add(prim.Min(magnitude, infinity), prim.Mul(is_nan, ir.const(0x400000, word)))
    odd = prim.BitwiseAnd(prim.RShift(bits, ir.const(16, word)), ir.const(1, word))
    raised = prim.Add(prim.Add(magnitude, odd), ir.const(0x7FFF, word))
    result = prim.BitwiseOr(sign, prim.BitwiseAnd(raised, ir.const(0xFFFF0000, word)))
    return prim.Let(var, x, ir.call("tirx.reinterpret", [result], dtype))
