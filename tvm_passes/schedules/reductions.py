"""Reads a function with no schedule as reductions over rows, with elementwise work around them.

Every intermediate buffer is inlined, so what is left uses only the arguments, a `row`, a `column`
and the results of the reductions. A row is the set of cells that one reduction combines, wherever
they lie in memory.
"""

import dataclasses
import functools
import math
from collections.abc import Sequence

from tvm import s_tir, tirx
from tvm.ir import TensorLoad, Var, prim

from tvm_passes import ir
from tvm_passes.analysis.facts import Facts
from tvm_passes.analysis.nature import buffer_parameters
from tvm_passes.analysis.targets import computes_in
from tvm_passes.analysis.terms import Terms
from tvm_passes.ir import Expr, Stmt
from tvm_passes.rewriting.rewrite import Rewriter
from tvm_passes.rules import divmod
from tvm_passes.schedules import combiners
from tvm_passes.schedules.combiners import Reduction, Update
from tvm_passes.schedules.elements import Store, is_plain, register, stores_in
from tvm_passes.versions.host import Host

MOST_LOADS = 400  # visited while inlining, which repeats an intermediate at each use


class Unsuited(Exception):
    """The function is of another kind."""


@dataclasses.dataclass(frozen=True)
class Rows:
    row: Var
    column: Var
    count: Expr
    length: Expr
    across: bool
    """Whether neighbours in memory are in neighbouring rows, as in a sum over an outer axis."""
    reductions: list[Reduction]
    for_each_row: list[Store]
    for_each_cell: list[Store]
    views: list[Stmt]
    """These declare a one-dimensional view of each argument. All accesses go through those."""
    host: Host
    facts: Facts
    """The facts inside the loops over `row` and `column`."""


@dataclasses.dataclass(frozen=True)
class _Block:
    spatial: dict[Var, Expr]  # each axis and its extent, in the order of the stored buffers' axes
    reduced: dict[Var, Expr]
    stores: list[Store]
    starts: list[Store]


def _need(holds: object) -> None:
    if not holds:
        raise Unsuited


def _product(sizes: Sequence[Expr]) -> Expr:
    return math.prod((ir.cast("int64", n) for n in sizes), start=ir.const(1, "int64"))


def _digits(index: Expr, axes: dict[Var, Expr]) -> dict[Var, Expr]:
    """Splits a flat index into a value for each axis. The last axis changes fastest."""
    values = {}
    for number, (var, extent) in reversed(list(enumerate(axes.items()))):
        size = ir.cast("int64", extent)
        values[var] = ir.cast(ir.dtype_of(var), index % size if number else index)
        index = index // size
    return values


def _widened(index: Expr, size: Expr, facts: Facts) -> Expr:
    """An index in int64, without the cast that `_digits` gives an int32 axis."""
    if type(index) is prim.Cast and ir.dtype_of(index) == ir.dtype_of(size):
        wide = index.value
        if ir.dtype_of(wide) == "int64" and facts.nonneg(wide) and facts.less(wide, size):
            return wide
    return ir.cast("int64", index)


def _block(nest: Stmt, facts: Facts) -> _Block:
    """Reads plain loops around a block that writes every cell of its buffers."""
    extents = {}
    while type(nest) is tirx.For:
        _need(nest.kind == tirx.ForKind.SERIAL and ir.is_zero(nest.min) and nest.step is None)
        _need(not nest.annotations)
        extents[nest.loop_var], nest = nest.extent, nest.body
    _need(type(nest) is s_tir.SBlockRealize and ir.is_true(nest.predicate))
    block, units = nest.block, {}
    _need(not block.alloc_buffers and not block.match_buffers)
    axes: dict[int, dict[Var, Expr]] = {tirx.IterVar.DataPar: {}, tirx.IterVar.CommReduce: {}}
    for axis, value in zip(block.iter_vars, nest.iter_values, strict=True):
        extent = extents.pop(value, ir.const(1, "int64") if ir.is_zero(value) else None)
        _need(extent is not None and axis.iter_type in axes and not facts.is_data(extent))
        _need(facts.terms(extent) != 0)
        if facts.terms(extent) == 1:
            units[axis.var] = ir.const_like(0, axis.var)
        else:
            axes[axis.iter_type][axis.var] = extent
    _need(not extents)
    spatial, reduced = axes.values()
    stores = stores_in(ir.substitute(block.body, units)) or []
    starts = [] if block.init is None else stores_in(ir.substitute(block.init, units)) or []
    _need(stores and bool(starts) == bool(reduced) == (block.init is not None))
    order = [i for i in stores[0].cell.indices if not ir.is_zero(i)]
    _need(len(order) == len(spatial) and set(order) == set(spatial))
    for store in (*stores, *starts):
        _need(not store.guards and len(store.cell.indices) == len(stores[0].cell.indices))
        cells = zip(store.cell.indices, stores[0].cell.indices, store.buffer.shape, strict=True)
        for index, first, size in cells:
            _need(
                facts.same(index, first) and facts.terms(size) == facts.terms(spatial.get(index, 1))
            )
    return _Block({var: spatial[var] for var in order}, reduced, stores, starts)


class _Reader:
    """Inlines one block after another."""

    def __init__(self, func: tirx.PrimFunc, first: _Block, facts: Facts) -> None:
        self.row_var, self.column = Var("row", "int64"), Var("column", "int64")
        # A lone row has no axis, so the function's own indices say 0 for it.
        self.row = self.row_var if first.spatial else ir.const(0, "int64")
        self.count, self.length = (
            _product(list(x.values())) for x in (first.spatial, first.reduced)
        )
        self.host = Host(facts)
        self.in_row = facts.in_loop(self.row_var, 0, self.count)
        self.in_cell = self.in_row.in_loop(self.column, 0, self.length)
        self.arguments = set(buffer_parameters(func))
        self.views: dict[Var, Var] = {}
        self.defined: dict[Var, Store] = {}
        self.results: dict[Var, Expr] = {}
        self.whole: list[tuple[Var, list[Expr]]] = []  # loads of arguments as large as all rows
        self._visited = 0

    def size(self, shape: Sequence[Expr]) -> Terms:
        return self.in_row.terms(_product(shape))

    @functools.cached_property
    def cells(self) -> Terms:
        return self.size([self.count, self.length])

    def offset(self, buffer: Var, indices: Sequence[Expr], facts: Facts) -> Expr:
        _need(not buffer.strides and ir.is_zero(buffer.elem_offset))
        offset = ir.const(0, "int64")
        for index, size in zip(indices, buffer.shape, strict=True):
            offset = offset * ir.cast("int64", size) + _widened(index, size, facts)
        return Rewriter(divmod.FOLD).expr(offset, facts)

    def cell(self, buffer: Var, indices: Sequence[Expr], facts: Facts) -> Expr:
        _need(buffer in self.arguments)
        if buffer not in self.views:
            shape = (_product(buffer.shape),)
            self.views[buffer] = tirx.decl_buffer(shape, buffer.dtype, buffer.name, buffer.data)
        return tirx.BufferLoad(self.views[buffer], [self.offset(buffer, indices, facts)])

    def inlined(self, e: Expr, facts: Facts) -> Expr:
        _need(is_plain(e) and computes_in(ir.dtype_of(e), facts))
        if type(e) is not TensorLoad:
            old = ir.children(e)
            new = [self.inlined(child, facts) for child in old]
            return ir.rebuilt(e, old, new)
        self._visited += 1
        _need(self._visited <= MOST_LOADS)
        buffer = e.source
        indices = [Rewriter(divmod.FOLD).expr(i, facts) for i in ir.children(e)]
        if (store := self.defined.get(buffer)) is not None:
            axes = zip(store.cell.indices, indices, strict=True)
            where = {v: ir.cast(ir.dtype_of(v), i) for v, i in axes if type(v) is Var}
            return self.inlined(ir.substitute(store.value, where), facts)
        if buffer in self.results:
            _need(facts.equal(self.offset(buffer, indices, facts), self.row))
            return self.results[buffer]
        indices = [self.inlined(index, facts) for index in indices]
        if self.size(buffer.shape) == self.cells:
            self.whole.append((buffer, indices))
        return self.cell(buffer, indices, facts)

    def reduction(self, block: _Block) -> Reduction:
        extents = [list(axes.values()) for axes in (block.spatial, block.reduced)]
        _need(list(map(self.size, extents)) == [self.size([self.count]), self.size([self.length])])
        where = _digits(self.row, block.spatial) | _digits(self.column, block.reduced)
        starts = {start.buffer: start.value for start in block.starts}
        _need(set(starts) == {store.buffer for store in block.stores})
        for store in block.stores:
            self.results[store.buffer] = register(store.buffer.name, ir.dtype_of(store.cell))
        updates = [
            Update(
                self.results[store.buffer],
                starts[store.buffer],
                self.inlined(ir.substitute(store.value, where), self.in_cell),
            )
            for store in block.stores
        ]
        if (found := combiners.of_updates(updates, self.in_cell)) is None:
            raise Unsuited
        return found

    def output(self, buffer: Var) -> tuple[bool, Store]:
        """Whether an output is as large as all the rows (or has one cell a row), and its store."""
        axes = {Var("axis", "int64"): size for size in buffer.shape}
        is_whole = self.size(buffer.shape) == self.cells
        _need(is_whole or self.size(buffer.shape) == self.size([self.count]))
        facts = self.in_cell if is_whole else self.in_row
        digits = _digits(self.row * self.length + self.column if is_whole else self.row, axes)
        shape = list(map(facts.terms, buffer.shape))
        alike = (at for x, at in self.whole if list(map(facts.terms, x.shape)) == shape)
        indices = [digits[axis] for axis in axes]
        if is_whole and (own := next(alike, None)) and self.visits_each_cell(own, buffer):
            indices = own
        value = self.inlined(tirx.BufferLoad(buffer, indices), facts)
        return is_whole, Store(self.cell(buffer, indices, facts), (), value)

    def visits_each_cell(self, indices: Sequence[Expr], buffer: Var) -> bool:
        """Whether the indices are (outer, column, inner), where the row is (outer, inner)."""
        facts, inner = self.in_cell, ir.const(1, "int64")
        offset = facts.terms(self.offset(buffer, indices, facts))
        for size in reversed(buffer.shape):
            spelt = (self.row // inner * self.length + self.column) * inner + self.row % inner
            if offset == facts.terms(Rewriter(divmod.FOLD).expr(spelt, facts)):
                return self.size([self.count]).over(facts.terms(inner)) is not None
            inner = inner * ir.cast("int64", size)
        return False


def read(func: tirx.PrimFunc, facts: Facts) -> Rows:
    """`func` as rows. Raises Unsuited for any other kind of function."""
    root = func.body
    _need(type(root) is s_tir.SBlockRealize and not root.iter_values)
    _need(func.attrs.get("tirx.noalias") and not root.block.match_buffers)
    body = root.block.body
    _need(any(type(s) is s_tir.SBlock and s.init is not None for s in ir.substatements(body)))
    blocks = [_block(nest, facts) for nest in (body.seq if type(body) is tirx.SeqStmt else [body])]
    written = [store.buffer for block in blocks for store in block.stores]
    _need(len(set(written)) == len(written))
    reader, reductions = _Reader(func, next(b for b in blocks if b.reduced), facts), []
    unwritten = set(written)
    for block in blocks:
        own = {store.buffer for store in block.stores}
        read_here = {x.source for store in block.stores for x in ir.loads(store.value)}
        _need(read_here.isdisjoint(unwritten - own if block.reduced else unwritten))
        _need(all(facts.is_pure(store.value) for store in block.stores))
        unwritten -= own
        if block.reduced:
            reductions.append(reader.reduction(block))
        else:
            reader.defined |= {store.buffer: store for store in block.stores}
    _need(reader.whole and not any(_is_product(r, reader) for r in reductions))
    buffer, indices = reader.whole[0]
    _need(reader.visits_each_cell(indices, buffer))
    inside = reader.in_cell
    offset = inside.terms(reader.offset(buffer, indices, inside))
    across = offset != inside.terms(reader.row * reader.length + reader.column)
    outputs = [reader.output(buffer) for buffer in written if buffer in reader.arguments]
    _need(outputs)
    return Rows(
        reader.row_var, reader.column, reader.count, reader.length, across, reductions,
        [store for is_whole, store in outputs if not is_whole],
        [store for is_whole, store in outputs if is_whole],
        [tirx.DeclBuffer(view, data=owner.data) for owner, view in reader.views.items()],
        reader.host, inside,
    )  # fmt: skip


def _is_product(reduction: Reduction, reader: _Reader) -> bool:
    """Whether it is a matrix times a vector, for which DLight has schedules of its own."""
    for part in reduction.parts:
        term = part.element.value if type(part.element) is prim.Cast else part.element
        is_sum_of_products = type(part.merged) is prim.Add and type(term) is prim.Mul
        if is_sum_of_products and not reader.in_cell.same(term.a, term.b):
            for load in ir.loads(term):
                moves = reader.column in set(ir.variables(load))
                if moves and reader.size(load.source.shape) != reader.cells:
                    return True
    return False
