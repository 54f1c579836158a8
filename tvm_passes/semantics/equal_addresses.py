"""Gives equal addresses the same `keep` tags again, for TVM's passes that compare addresses.

TVM compares addresses by their text when it shrinks a buffer to the cells that are used, and when
it decides whether two accesses to shared memory need a barrier between them. A needless barrier can
fail the build, because TVM refuses to put one under a condition.
"""

from collections.abc import Callable, Hashable

import tvm_ffi
from tvm import tirx
from tvm.ir import Call, TensorLoad, Var

from tvm_passes import ir
from tvm_passes.analysis.facts import Facts
from tvm_passes.analysis.memory import Memory, written_by
from tvm_passes.ir import Expr, Stmt, marks


def unify_unchanging_addresses(func: tirx.PrimFunc, facts: Facts) -> tirx.PrimFunc:
    """Unifies the addresses into the function's own buffers, if no store can change them.

    Were the address `cursor[0]` unified, its buffer would shrink to one cell although it moves.
    """
    if marks.GATHERS not in func.attrs:
        return func
    memory, written, arguments = Memory(func), written_by(func.body), set(func.params)

    def is_read_only(buffer: Var) -> bool:
        return buffer not in written and not memory.is_view(buffer)

    return _unified(func, lambda buffer: buffer not in arguments, is_read_only)


def unify_shared_addresses(func: tirx.PrimFunc, facts: Facts) -> tirx.PrimFunc:
    """Unifies the addresses into shared memory, up to each store that may change them."""
    if marks.GATHERS not in func.attrs:
        return func
    return _unified(func, lambda buffer: buffer.scope().startswith("shared"), lambda _: True)


def _unified(
    func: tirx.PrimFunc, addressed: Callable[[Var], bool], may_load: Callable[[Var], bool]
) -> tirx.PrimFunc:
    known: dict[Hashable, tuple[Expr, set[Var]]] = {}  # with the buffers that each loads from

    def first_seen(e: Expr, mutator: Expr) -> Expr:
        if ir.op_name(e) != ir.KEEP:
            return mutator.default_mutate(e)
        loaded = {load.source for load in ir.loads(e)}
        if not all(map(may_load, loaded)):
            return e
        return known.setdefault(marks.untagged(e), (e, loaded))[0]

    def address(buffer: Var, indices: Expr) -> list[Expr]:
        if not indices or not addressed(buffer):
            return list(indices)
        return [tvm_ffi.structural_mutate(index, (Call, first_seen)) for index in indices]

    def load(e: Expr) -> Expr:
        new = address(e.source, old := ir.children(e))
        return ir.rebuilt(e, old, new)

    def store(s: Stmt) -> Stmt:
        new = address(s.buffer, s.indices)
        for key in [key for key, (_, loaded) in known.items() if s.buffer in loaded]:
            del known[key]
        return s if ir.all_same(s.indices, new) else ir.store(s.buffer, s.value, new)

    body = tvm_ffi.structural_map(func.body, [(TensorLoad, load), (tirx.BufferStore, store)])
    return ir.with_body(func, body)
