"""Converts to and from 8-bit floats on llvm.

TVM's conversions only move the exponent and the fraction, so they get zeros, subnormals, NaN and
overflow wrong. Loads and stores of the arguments go through ours, which give `ml_dtypes`' values.
"""

import math
from typing import Any

import ml_dtypes
import numpy as np
import tvm_ffi
from tvm import tirx
from tvm.ir import Call, TensorLoad, Var, prim

from tvm_passes import ir
from tvm_passes.analysis.constants import element, retyped, spread
from tvm_passes.analysis.facts import Facts
from tvm_passes.analysis.nature import buffer_parameters
from tvm_passes.intrinsics.portable import let
from tvm_passes.ir import Expr, Stmt

_TYPES = tuple(
    f"float8_{name}"
    for name in ("e4m3fn", "e5m2", "e4m3", "e3m4", "e4m3fnuz", "e5m2fnuz", "e4m3b11fnuz")
)
_DECODE, _ENCODE = "tvm_passes.from_float8", "tvm_passes.to_float8"  # (value, index into _TYPES)


def convert_float8(func: tirx.PrimFunc, facts: Facts) -> tirx.PrimFunc:
    """Rewrites accesses to flat float8 arguments. TVM widens the buffers that a function owns."""
    buffers: set[Var] = {b for b in buffer_parameters(func) if str(b.dtype) in _TYPES}
    if facts.target_kind != "llvm" or not buffers:
        return func
    for s in ir.substatements(func.body):
        is_view = type(s) is tirx.DeclBuffer and ir.viewed_by(s) in buffers
        if is_view and str(s.buffer.dtype) in _TYPES:
            buffers.add(s.buffer)

    def is_ours(e: Expr) -> bool:
        return type(e) is TensorLoad and e.source in buffers

    def converted(name: str, x: Expr, dtype: str, result: str) -> Expr:
        return ir.call(name, [x, ir.const(_TYPES.index(dtype), "int32")], retyped(x, result))

    def load(e: Expr, mutator: Any) -> Expr:
        e = mutator.default_mutate(e)
        if not is_ours(e):
            return e
        return prim.Cast(e.ty, converted(_DECODE, _bits(e, "uint8"), element(e), "float32"))

    def store(s: Stmt, mutator: Any) -> Stmt:
        if s.buffer not in buffers:
            return mutator.default_mutate(s)
        value, indices = ir.unkept(s.value), [mutator.mutate(i) for i in s.indices]
        if is_ours(value):
            return ir.store(s.buffer, mutator.default_mutate(value), indices)
        exact = mutator.mutate(value.value if type(value) is prim.Cast else value)
        wide = ir.cast(retyped(exact, "float64"), exact)
        code = converted(_ENCODE, wide, element(value), "uint8")
        return ir.store(s.buffer, _bits(code, element(value)), indices)

    def call(e: Expr, mutator: Any) -> Expr:
        if ir.op_name(e) in ("tirx.reinterpret", "tirx.address_of") and is_ours(e.args[0]):
            return ir.with_children(e, [mutator.default_mutate(e.args[0])])
        return mutator.default_mutate(e)

    visits = [(TensorLoad, load), (tirx.BufferStore, store), (Call, call)]
    return func.with_body(tvm_ffi.structural_mutate(func.body, visits))


def _bits(e: Expr, dtype: str) -> Expr:
    return ir.call("tirx.reinterpret", [e], retyped(e, dtype))


class _Format:
    """The constants of one type, and helpers that build them in the lanes of `call`."""

    def __init__(self, call: Expr) -> None:
        number = call.args[1]
        index = (number.value if type(number) is prim.Broadcast else number).value
        self._type, self._call = getattr(ml_dtypes, _TYPES[index]), call
        info = ml_dtypes.finfo(self._type)
        self.fraction, self.least_exponent = int(info.nmant), int(info.minexp)
        self.largest = self.code(float(info.max))

    def code(self, value: float) -> int:
        return int(np.array(value).astype(self._type).view("uint8"))

    def integer(self, value: int) -> Expr:
        return ir.const(value, retyped(self._call, "int64"))

    def real(self, value: float) -> Expr:
        return spread(prim.FloatImm("float64", value), ir.dtype_of(self._call))


def _decode(call: Expr) -> Expr:
    form = _Format(call)
    number, real = form.integer, form.real

    def body(code: Expr) -> Expr:
        size = prim.BitwiseAnd(code, number(0x7F))
        # Shifted into a float64's exponent and fraction, the code reads as its value times a fixed
        # power of two. That holds for subnormals too.
        tiny = _bits(prim.LShift(size, number(52 - form.fraction)), "float64")
        value = prim.Mul(tiny, real(2.0 ** (1022 + form.least_exponent)))
        value = prim.Select(prim.GT(size, number(form.largest)), real(math.nan), value)
        if form.code(math.inf) != form.code(math.nan):
            infinite = prim.EQ(size, number(form.code(math.inf)))
            value = prim.Select(infinite, real(math.inf), value)
        value = prim.Select(prim.EQ(code, size), value, prim.Mul(value, real(-1)))
        return prim.Select(prim.EQ(code, number(form.code(math.nan))), real(math.nan), value)

    return prim.Cast(call.ty, let(ir.cast(retyped(call, "int64"), call.args[0]), body))


def _encode(call: Expr) -> Expr:
    form = _Format(call)
    number, real = form.integer, form.real

    def body(x: Expr) -> Expr:
        word, dropped = _bits(x, "int64"), 52 - form.fraction
        size = tirx.abs(x)
        # The fields of a normal result, rounded to even. Far larger values overflow all the same.
        fields = _bits(prim.Min(size, real(2.0**64)), "int64")
        odd = prim.BitwiseAnd(prim.RShift(fields, number(dropped)), number(1))
        rounded = prim.RShift(fields + number(2 ** (dropped - 1) - 1) + odd, number(dropped))
        normal = rounded - number((1022 + form.least_exponent) << form.fraction)
        # Adding this power of two rounds the value to a multiple of the least subnormal, and leaves
        # that multiple in the low bits.
        magic = real(2.0 ** (52 + form.least_exponent - form.fraction))
        subnormal = prim.BitwiseAnd(_bits(prim.Add(size, magic), "int64"), number(0xFF))
        code = prim.Select(prim.LT(size, real(2.0**form.least_exponent)), subnormal, normal)
        code = prim.Select(prim.GT(code, number(form.largest)), number(form.code(math.inf)), code)
        code = prim.Select(prim.EQ(x, x), code, number(form.code(math.nan)))
        negative = prim.LT(word, number(0))
        if form.code(-0.0) == 0:  # that code is the type's NaN
            negative = prim.And(negative, prim.NE(code, number(0)))
        return prim.Select(negative, prim.BitwiseOr(code, number(0x80)), code)

    return prim.Cast(call.ty, let(call.args[0], body))


for _name, _lower in ((_DECODE, _decode), (_ENCODE, _encode)):
    ir.register_pure_op(_name)
    tirx.op.register_intrin_lowering(_name, target="default", f=_lower)
