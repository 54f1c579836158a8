"""Recognises TVM's `tirx` dialect, which the pipeline that we extend cannot lower."""

import tvm
from tvm.tirx.stmt import ScopeIdDefStmt
from tvm.tirx.tile_primitive import TilePrimitiveCall

from tvm_passes import ir
from tvm_passes.rewriting.passes import prim_funcs


def refuse_tirx(mod: tvm.IRModule) -> None:
    """Raise ValueError for a function in that dialect. TVM's own error would not say why."""
    for symbol, func in prim_funcs(mod):
        if ir.holds(func.body, (ScopeIdDefStmt, TilePrimitiveCall)):
            raise ValueError(
                f"{symbol.name_hint} is in TVM's tirx dialect (T.cta_id, T.thread_id, tile "
                "primitives), which tvm_passes does not support. Build it with "
                'tir_pipeline="tirx", or write it with s_tir=True and T.thread_binding'
            )
