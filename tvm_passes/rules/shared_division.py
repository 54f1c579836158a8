"""Exact float32 division on CUDA, where the turns of an unrolled loop have one divisor.

    for lane:                            for lane:  q[lane] = a[lane]
        out[lane] = f(a[lane] / b)   ->  divide_all(q, b)
                                         for lane:  out[lane] = f(q[lane])

That is how a softmax or a norm divides a vector by a value of its row.
"""

from collections.abc import Callable, Iterator

from tvm import tirx
from tvm.ir import TensorLoad, Var, prim

from tvm_passes import ir
from tvm_passes.analysis.facts import Facts
from tvm_passes.analysis.memory import Memory, owners
from tvm_passes.intrinsics.quotients import divide_all
from tvm_passes.ir import Expr, Stmt
from tvm_passes.rewriting import record

MOST_TURNS = 16  # each holds a dividend and a quotient in registers


def share_divisors(func: tirx.PrimFunc, facts: Facts) -> tirx.PrimFunc:
    if not ir.holds(func.body, (prim.Div,)):
        return func
    memory, owner = Memory(func), owners(func.body)

    def changes(stored: Var, loaded: Var) -> bool:
        return memory.may_change(owner.get(loaded, loaded), {owner.get(stored, stored)})

    return ir.map_nodes(func, tirx.For, lambda loop: _shared(loop, changes, facts))


def _shared(loop: Stmt, changes: Callable[[Var, Var], bool], facts: Facts) -> Stmt:
    if loop.kind != tirx.ForKind.UNROLLED or type(store := loop.body) is not tirx.BufferStore:
        return loop
    turn, count = loop.loop_var, loop.extent.value if type(loop.extent) is prim.IntImm else 0
    if not 1 < count <= MOST_TURNS or not ir.is_zero(loop.min) or loop.step is not None:
        return loop

    def can_go_first(e: Expr) -> bool:
        is_changed = any(changes(store.buffer, load.source) for load in ir.loads(e))
        return not is_changed and not ir.uses(e.b, {turn})

    division = next(filter(can_go_first, _divisions(store.value)), None)
    if division is None or not all(map(facts.is_pure, ir.parts(store)[0])):
        return loop
    record.fired("shared_divisor")
    quotients = tirx.decl_buffer((count,), "float32", "quotients", scope="local")

    def each_turn(body: Stmt) -> Stmt:
        own = Var(turn.name, turn.ty)
        return tirx.For(own, loop.min, loop.extent, loop.kind, ir.substitute(body, {turn: own}))

    def with_quotient(e: Expr) -> Expr:
        if e.same_as(division):
            return tirx.BufferLoad(quotients, [turn])
        return ir.rebuilt(e, ir.children(e), [with_quotient(x) for x in ir.children(e)])

    dividends = each_turn(ir.store(quotients, division.a, [turn]))
    rest = each_turn(ir.store(store.buffer, with_quotient(store.value), store.indices))
    return ir.seq([tirx.AllocBuffer(quotients), dividends, divide_all(quotients, division.b), rest])


def _divisions(e: Expr) -> Iterator[Expr]:
    """The float32 divisions that `e` evaluates whatever happens, outside any binding or address."""
    if type(e) is prim.Div and ir.dtype_of(e) == "float32":
        yield e
    if not ir.is_choice(e) and type(e) not in (prim.And, prim.Or, prim.Let, TensorLoad):
        for operand in ir.children(e):
            yield from _divisions(operand)
