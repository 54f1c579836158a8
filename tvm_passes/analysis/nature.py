"""What kind of thing an expression is: index or data, pure or not, the same as another."""

import functools
from collections.abc import Hashable, Sequence
from typing import Any

import tvm
import tvm_ffi
from tvm import tirx
from tvm.ir import Call, TensorLoad, Var, prim

from tvm_passes import ir
from tvm_passes.analysis.definitions import Definitions
from tvm_passes.ir import Expr
from tvm_passes.ir.memo import memoised

DATA, READS, EFFECTS = 1, 2, 4  # flags: it is no index, it reads memory, it has side effects
_INDEX_TYPES = ("int32", "int64", "bool")


def buffer_parameters(func: tirx.PrimFunc) -> list[Var]:
    return [p for p in func.params if tirx.is_buffer_var(p)]


def _geometry(buffer: Var) -> list[Expr]:
    """The expressions in a buffer's shape, strides and offset."""
    ty: Expr = buffer.ty
    return [e for e in (*ty.shape, *ty.strides, ty.elem_offset) if e is not None]


def _index_arguments(func: tirx.PrimFunc) -> set[int]:
    """The addresses of the variables that are part of a shape, stride, offset or extent."""
    roots = [e for buffer in buffer_parameters(func) for e in _geometry(buffer)]
    bound: dict[int, Expr] = {}
    for s in ir.substatements(func.body):
        match s:
            case tirx.For():
                roots.append(s.extent)
            case tirx.Bind():
                bound[s.var.__chandle__()] = s.value
            case tirx.AllocBuffer() | tirx.DeclBuffer():
                roots += _geometry(s.buffer)
            case tvm.s_tir.SBlock():
                buffers = *s.alloc_buffers, *(match.buffer for match in s.match_buffers)
                roots += [e for buffer in buffers for e in _geometry(buffer)]
            case tirx.AttrStmt() if ir.is_thread_scope(s):
                roots.append(s.value)
    seen: dict[int, Expr] = {}
    while roots:
        e = roots.pop()
        if (handle := e.__chandle__()) in seen:
            continue
        seen[handle] = e
        if handle in bound:
            roots.append(bound[handle])
        elif type(e) is not TensorLoad and ir.op_name(e) != ir.KEEP:
            roots += ir.children(e)
    return {handle for handle, e in seen.items() if type(e) is Var}


def _is_from_float(e: Expr) -> bool:
    return type(e) is prim.Cast and ir.is_float(ir.dtype_of(e.value))


@functools.cache
def _call_flags(name: str | None) -> int:
    if name in (ir.IF_THEN_ELSE, ir.LIKELY, ir.PINNED):
        return 0
    effect = None if name is None else tvm.ir.Op.get(name).get_attr("TCallEffectKind")
    if effect is None or int(effect) > 2:
        return DATA | READS | EFFECTS
    return DATA | READS if int(effect) == 2 else DATA


class Nature:
    """Classifies the expressions of one function, and remembers each answer.

    `flags(e, definitions)` says which of DATA, READS and EFFECTS apply to `e`. `identity(e)` is a
    number that is equal for expressions of the same structure, whatever `keep` calls they hold.
    """

    def __init__(self, func: tirx.PrimFunc, dimensions: Sequence[Expr]) -> None:
        """`dimensions` are those of the function's arguments."""
        nodes = list(ir.subexpressions(*dimensions))
        self._func = func
        self._dimensions = {n.__chandle__() for n in dimensions if type(n) is Var}
        # Casts in a shape, such as the `int64(0.8 * float32(n))` of a resize.
        self._sizes = [e for e in nodes if _is_from_float(e) and not ir.loads(e)]
        self._entry = Definitions()
        self._numbers: dict[Hashable, int] = {}
        self.flags = memoised(self._classify)
        self.identity = memoised(self._number)

    @functools.cached_property
    def _index(self) -> set[int]:
        return _index_arguments(self._func)

    def _is_index_argument(self, var: Var) -> bool:
        """Most arguments are dimensions, which spares us a walk over the whole function."""
        return var.__chandle__() in self._dimensions or var.__chandle__() in self._index

    def _is_size(self, e: Expr) -> bool:
        """Whether `e` is a cast in an argument's shape. That is an index, even from a float."""
        if not self._sizes or not _is_from_float(e):
            return False
        return any(tvm_ffi.structural_equal(e, size) for size in self._sizes)

    def _classify(self, e: Expr, at: Definitions) -> int:
        kind = type(e)
        if kind in ir.BINARY:
            return self.flags(e.a, at) | self.flags(e.b, at)
        flags = 0 if ir.element_of(ir.dtype_of(e)) in _INDEX_TYPES else DATA
        if kind is Var:
            if (link := at.find(e)) is None:
                return DATA if flags or not self._is_index_argument(e) else 0
            if link.source is None:
                return flags
            return flags | self.flags(link.source, link.outer) & DATA
        if isinstance(e, tvm.ir.Constant) or (kind is prim.Cast and self._is_size(e)):
            return flags
        if kind is prim.Let:
            inside = at.with_value(e.var, e.value)
            return flags | self.flags(e.value, at) | self.flags(e.body, inside)
        operands = ir.children(e)
        if kind is TensorLoad:
            flags |= DATA | READS
        elif kind is Call:
            flags |= _call_flags(ir.op_name(e))
        elif not operands:
            return DATA | READS | EFFECTS
        for operand in operands:
            flags |= self.flags(operand, at)
        return flags

    def _number(self, e: Expr) -> int:
        structure = self._structure(ir.unkept(e))
        return self._numbers.setdefault(structure, len(self._numbers))

    def _structure(self, e: Expr) -> Hashable:
        kind: Any = type(e)
        if kind in ir.BINARY:
            return kind, self.identity(e.a), self.identity(e.b)
        detail: Hashable = None
        if kind in (prim.IntImm, prim.FloatImm, tvm.ir.StringImm):
            detail = repr(e.value)
        elif kind in (Var, prim.Let, prim.Shuffle) or self.flags(e, self._entry) & EFFECTS:
            return e.__chandle__()
        elif kind is TensorLoad:
            detail = e.source.__chandle__()
        elif kind is Call:
            detail = ir.op_name(e), None if e.attrs is None else e.attrs.__chandle__()
        elif not ir.children(e):
            return e.__chandle__()
        return kind, ir.dtype_of(e), detail, *map(self.identity, ir.children(e))
