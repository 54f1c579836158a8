"""Operators that copy a tensor, and then update the cells that indices name.

TVM has a kernel for each. Between them, they write out of bounds for a negative index, misplace
updates that cover only a corner, let threads add to one cell at once, and keep 16-bit sums.
"""

import functools
from collections.abc import Callable, Collection, Sequence

import tvm
from tvm import relax, te, tirx
from tvm.ir import Var, prim

from tvm_passes import ir
from tvm_passes.graph.operators.adapting import (
    Builder,
    Compute,
    Definition,
    Legaliser,
    between_casts,
    broadcast_cell,
    has_halves,
    is_for_gpu,
)
from tvm_passes.graph.operators.indexing import from_the_end
from tvm_passes.ir import Expr, Stmt
from tvm_passes.ir.marks import OPAQUE
from tvm_passes.schedules import pointwise, threads
from tvm_passes.schedules.blocks import digits, product_of

_COMBINE: dict[str, Callable[[Expr, Expr], Expr]] = {
    "update": lambda _, new: new,
    "add": prim.Add,
    "mul": prim.Mul,
    "min": prim.Min,
    "max": prim.Max,
}
Axes = dict[Var, Expr]  # each index and its extent


def _axes(shape: Sequence[Expr]) -> Axes:
    return {Var("at", "int64"): size for size in shape}


def _in_parallel(axes: Axes, body: Stmt) -> Stmt:
    index, count = Var("index", "int64"), product_of(axes.values())
    body = ir.substitute(body, digits(index, axes))
    if is_for_gpu():
        body = pointwise.one_each(index, count, body, pointwise.THREADS).launch
    else:
        body = tirx.For(index, ir.const(0, "int64"), count, tirx.ForKind.PARALLEL, body)
    return threads.when(count > 0, body)


def _scatter(
    tensors: list[te.Tensor],
    shape: Sequence[Expr],
    apart: Collection[int],
    update: Compute,
    how: str,
) -> te.Tensor:
    """A copy of `tensors[0]`, with an update for each index into `shape`.

    `update(at, *buffers)` gives the cell's indices and the new value. Updates that differ along an
    axis in `apart` go to different cells, so they run in parallel. The others run in order.
    """

    def body(inputs: list[Var], outputs: list[Var]) -> Stmt:
        (out,), cells, steps = outputs, _axes(inputs[0].shape), _axes(shape)
        copy = tirx.BufferStore(out, tirx.BufferLoad(inputs[0], list(cells)), list(cells))
        if ir.is_zero(product_of(shape)):
            return _in_parallel(cells, copy)
        place, value = update(list(steps), *inputs)
        work = tirx.BufferStore(out, _COMBINE[how](tirx.BufferLoad(out, place), value), place)
        for axis, var in reversed(list(enumerate(steps))):
            if axis not in apart:
                zero = ir.const_like(0, var)
                work = tirx.For(var, zero, steps.pop(var), tirx.ForKind.SERIAL, work)
        return ir.seq([_in_parallel(cells, copy), _in_parallel(steps, work)])

    def buffer(x: te.Tensor) -> Var:
        return tirx.decl_buffer(x.shape, x.dtype, x.op.name)

    buffers = {"in_buffers": list(map(buffer, tensors)), "out_buffers": [buffer(tensors[0])]}
    return te.extern([tensors[0].shape], tensors, body, "scatter", **buffers)


def _kernel(builder: Builder, call: Expr, compute: Compute, *tensors: Expr) -> Expr:
    name = call.op.name.rpartition(".")[2]
    attrs = {"tirx.is_scheduled": True, "op_pattern": OPAQUE}
    return builder.call_te(compute, *tensors, primfunc_name_hint=name, primfunc_attrs=attrs)


def _accumulates(how: str, call: Expr) -> bool:
    return how in ("add", "mul") and has_halves(call)


def _scatter_elements(builder: Builder, call: Expr, stock: Legaliser) -> Expr:
    how, axis = str(call.attrs.reduction), int(call.attrs.axis) % call.ty.ndim
    if how not in _COMBINE:
        return stock(builder, call)
    if _accumulates(how, call):
        return between_casts(builder, call, stock)

    def update(at: list[Var], x: Var, indices: Var, values: Var) -> tuple[list[Expr], Expr]:
        place = from_the_end(tirx.BufferLoad(indices, at), x.shape[axis])
        return [*at[:axis], place, *at[axis + 1 :]], tirx.BufferLoad(values, at)

    def compute(*tensors: te.Tensor) -> te.Tensor:
        apart = set(range(call.ty.ndim)) - {axis}
        return _scatter(list(tensors), tensors[1].shape, apart, update, how)

    return _kernel(builder, call, compute, *call.args)


def _scatter_nd(builder: Builder, call: Expr, stock: Legaliser) -> Expr:
    how, (*lists, depth) = str(call.attrs.reduction), call.args[1].ty.shape
    if how not in _COMBINE or type(depth) is not prim.IntImm:
        return stock(builder, call)
    if _accumulates(how, call):
        return between_casts(builder, call, stock)

    def update(at: list[Var], x: Var, indices: Var, values: Var) -> tuple[list[Expr], Expr]:
        named = (tirx.BufferLoad(indices, [*at[: len(lists)], k]) for k in range(depth.value))
        return [*map(from_the_end, named, x.shape), *at[len(lists) :]], tirx.BufferLoad(values, at)

    def compute(*tensors: te.Tensor) -> te.Tensor:
        shape = tensors[2].shape
        return _scatter(list(tensors), shape, range(len(lists), len(shape)), update, how)

    return _kernel(builder, call, compute, *call.args)


def _index_put(builder: Builder, call: Expr, _stock: Legaliser) -> Expr:
    """Without `accumulate`, a cell that is named twice gets either value, as in PyTorch."""
    (x, indices, values), how = call.args, "add" if call.attrs.accumulate else "update"
    if _accumulates(how, call):
        x, values = (relax.op.astype(y, "float32") for y in (x, values))
        return relax.op.astype(relax.op.index_put(x, indices, values, True), str(call.ty.dtype))
    if isinstance(indices.ty, tvm.ir.TupleType):
        indices = [builder.emit(relax.TupleGetItem(indices, k)) for k in range(x.ty.ndim)]
    else:
        indices = [indices]

    def compute(x: te.Tensor, values: te.Tensor, *indices: te.Tensor) -> te.Tensor:
        shape = functools.reduce(tvm.topi.add, indices).shape  # used only to broadcast

        def update(at: list[Var], x: Var, values: Var, *indices: Var) -> tuple[list[Expr], Expr]:
            place = list(map(from_the_end, (broadcast_cell(i, at) for i in indices), x.shape))
            if not tvm.sym.Analyzer().can_prove_equal(*map(product_of, (values.shape, shape))):
                return place, broadcast_cell(values, at)
            # As many values as places are taken in order, whatever their shape.
            flat = ir.const(0, "int64")
            for index, size in zip(at, shape, strict=True):
                flat = flat * size + index
            found = digits(flat, axes := _axes(values.shape))
            return place, tirx.BufferLoad(values, [found[axis] for axis in axes])

        apart = range(len(shape) if how == "update" else 0)
        return _scatter([x, values, *indices], shape, apart, update, how)

    return _kernel(builder, call, compute, x, values, *indices)


def _take_backward(builder: Builder, call: Expr, stock: Legaliser) -> Expr:
    if has_halves(call):
        return between_casts(builder, call, stock)
    (gradient, x, indices), axis = call.args, int(call.attrs.axis or 0) % call.ty.ndim
    end = axis + indices.ty.ndim

    def update(at: list[Var], x: Var, indices: Var, values: Var) -> tuple[list[Expr], Expr]:
        place = from_the_end(tirx.BufferLoad(indices, at[axis:end]), x.shape[axis])
        return [*at[:axis], place, *at[end:]], tirx.BufferLoad(values, at)

    def compute(*tensors: te.Tensor) -> te.Tensor:
        shape = tensors[2].shape
        apart = set(range(len(shape))) - set(range(axis, end))
        return _scatter(list(tensors), shape, apart, update, "add")

    return _kernel(builder, call, compute, builder.emit(relax.op.zeros_like(x)), indices, gradient)


DEFINITIONS: dict[str, Definition] = {
    "scatter_elements": _scatter_elements,
    "scatter_nd": _scatter_nd,
    "index_put": _index_put,
    "grad.take_backward": _take_backward,
}
