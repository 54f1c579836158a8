"""Writes a function again in float64."""

import tvm_ffi
from tvm import tirx
from tvm.ir import Call, TensorLoad, Var, prim

from tvm_passes import ir
from tvm_passes.ir import Expr, Stmt
from tvm_passes.rewriting.walk import with_parts


def _wide(dtype: str) -> str:
    return "float64" if ir.is_float(dtype) else dtype


def in_float64(func: tirx.PrimFunc) -> tirx.PrimFunc:
    """`func`, which has no schedule and no views, with float64 for every float."""
    new: dict[Var, Var] = {}

    def variable(var: Var) -> Var:
        if var not in new and tirx.is_buffer_var(var):
            new[var] = tirx.decl_buffer(var.shape, _wide(str(var.dtype)), var.name)
        elif var not in new and ir.is_float(ir.dtype_of(var)):
            new[var] = Var(var.name, "float64")
        return new.get(var, var)

    def expr(e: Expr) -> Expr:
        kind, operands = type(e), list(map(expr, ir.children(e)))
        if kind is Var:
            return variable(e)
        if kind is TensorLoad:
            return tirx.BufferLoad(variable(e.source), operands)
        if kind is prim.FloatImm:
            return prim.FloatImm("float64", e.value)
        if kind is prim.Cast:
            return ir.cast(_wide(ir.dtype_of(e)), operands[0])
        if kind is Call:
            return ir.call(e.op, operands, _wide(ir.dtype_of(e)))
        return ir.with_children(e, operands) if operands else e

    def stmt(s: Stmt) -> Stmt:
        old, bodies = ir.parts(s)
        exprs = list(map(expr, old))
        if type(s) is tirx.BufferStore:
            return tirx.BufferStore(variable(s.buffer), exprs[0], exprs[1:])
        if type(s) is tirx.Bind:
            return tirx.Bind(variable(s.var), exprs[0])
        return with_parts(s, exprs, list(map(stmt, bodies)))

    body = tvm_ffi.structural_map(stmt(func.body), (Var, lambda var: new.get(var, var)))
    return tirx.PrimFunc(list(map(variable, func.params)), body, func.ret_type, func.attrs)
