"""The operators that make tensors, or move their elements."""

from collections.abc import Callable
from typing import Any

import numpy as np
import tvm
from tvm import relax
from tvm.relax import op

from benchmarks.catalogue.rows import Accuracy, Edges, Input, Row, given, integers, uniform

Function = Callable[..., Any]
_MATRIX, _CUBE = ("n", 64), ("n", 6, 16)


def _moves(function: Function, twin: Function, *inputs: Any, **more: Any) -> Row:
    return Row(function, twin, inputs or [_CUBE], **more)


def _size(x: relax.Var) -> Any:
    return x.ty.shape[0]


def _scattered(combine: np.ufunc | None, where: Function) -> Function:
    """`where` turns the index tensors into NumPy's index. With no `combine`, updates replace."""

    def twin(x: np.ndarray, *others: np.ndarray) -> np.ndarray:
        *indices, updates = others
        x = x.copy()
        if combine is None:
            x[where(*indices)] = updates
        else:
            combine.at(x, where(*indices), updates)
        return x

    return twin


def _in_each_row(columns: np.ndarray) -> tuple[np.ndarray, ...]:
    return np.arange(len(columns))[:, None], columns


def _reversed_heads(x: np.ndarray, lengths: np.ndarray) -> np.ndarray:
    x = x.copy()
    for row, length in zip(x, lengths, strict=True):
        row[:length] = row[:length][::-1]
    return x


def _with_slice(x: np.ndarray, part: np.ndarray) -> np.ndarray:
    x = x.copy()
    x[:, 3:15:4] = part
    return x


def _inspected(x: relax.Var) -> relax.Expr:
    def field(name: str, *axis: Any) -> relax.Expr:
        return tvm.ir.Call(tvm.ir.Op.get(f"relax.inspect.tensor_{name}"), [x, *axis])

    names = "ndim", "byte_offset", "elem_offset", "dtype_code", "dtype_bits", "dtype_lanes"
    first = relax.prim_value(0)
    return relax.Tuple([field("shape_i", first), field("stride_i", first), *map(field, names)])


def _padded(mode: str, as_numpy: str) -> Row:
    return _moves(
        lambda x: op.nn.pad(x, [0, 0, 2, 3, 1, 4], mode),
        lambda x: np.pad(x, [(0, 0), (2, 3), (1, 4)], as_numpy),
    )


def _take(mode: str, low: int, high: int, twin: Function) -> Row:
    inputs = (40, 64), integers(("n", 3), low, high)
    return _moves(lambda x, i: op.take(x, i, 0, mode), twin, *inputs)


_DISTINCT = Input(("n", 4), lambda rng, shape: rng.integers(-4, 4, shape) * 4 + range(4), "int64")
_REPEATED = integers(("n", 40), -3, 3)
_UPDATES = Input(("n", 40), lambda rng, shape: rng.integers(-2, 3, shape))  # their sums are exact
_COUNTS = Input(_MATRIX, _UPDATES.fill)
_MANY_ONES = Input(("k", 1), lambda _, shape: np.ones(shape) / 4)

ROWS: dict[str, Row] = {
    "arange": _moves(
        lambda x: op.arange(1, _size(x) * 3 + 1, 3, "int64"), lambda x: np.arange(len(x)) * 3 + 1
    ),
    "arange_of_floats": _moves(
        lambda x: op.arange(0, _size(x), 1, x.ty.dtype),
        lambda x: np.arange(len(x)),
        ("k",),
        empty="k",
    ),
    "eye": _moves(lambda x: op.eye(4, 6, 1, str(x.ty.dtype)), lambda _: np.eye(4, 6, 1)),
    "eye_like": _moves(lambda x: op.eye_like(x, -1), lambda x: np.eye(*x.shape, -1), _MATRIX),
    "full": _moves(
        lambda x: op.full(x.ty.shape, relax.const(-np.inf, str(x.ty.dtype))),
        lambda x: np.full(x.shape, -np.inf),
    ),
    "full_like": _moves(op.full_like, np.full_like, _CUBE, ()),
    "ones": _moves(lambda x: op.ones(x.ty.shape, x.ty.dtype), np.ones_like),
    "ones_like": _moves(op.ones_like, np.ones_like),
    "zeros": _moves(lambda x: op.zeros(x.ty.shape, x.ty.dtype), np.zeros_like),
    "zeros_like": _moves(op.zeros_like, np.zeros_like),
    "tril": _moves(lambda x: op.tril(x, 2), lambda x: np.tril(x, 2)),
    "triu": _moves(lambda x: op.triu(x, -1), lambda x: np.triu(x, -1)),
    "hamming_window": _moves(
        lambda x: op.hamming_window(4001, False, 0.54, 0.46, str(x.ty.dtype)),
        lambda _: np.hamming(4001),
        accuracy=Accuracy.OVERALL,
    ),
    "one_hot": _moves(
        lambda i: op.one_hot(i, relax.prim_value(1.0), relax.prim_value(0.0), 9),
        lambda i: np.eye(9)[i],
        integers(("n", 5), 0, 9),
    ),
    "size": _moves(op.size, np.size),
    "shape_to_tensor": _moves(
        lambda x: op.shape_to_tensor(x.ty.shape), lambda x: np.array(x.shape)
    ),
    "inspect": _moves(
        _inspected,
        lambda x: (len(x), 64, 2, 0, 0, 2, 32, 1),
        Input(_MATRIX, dtype="float32"),
        empty="",
    ),
    "broadcast_to": _moves(
        lambda x: op.broadcast_to(x, [_size(x), 6, 16]), lambda x: x.repeat(6, 1), ("n", 1, 16)
    ),
    "concat": _moves(
        lambda *xs: op.concat(xs, 1),
        lambda *xs: np.concatenate(xs, 1),
        _MATRIX,
        ("n", "k"),
        empty="nk",
    ),
    "stack": _moves(lambda *xs: op.stack(xs, 1), lambda *xs: np.stack(xs, 1), _MATRIX, _MATRIX),
    "split": _moves(lambda x: op.split(x, [3, 8], 2), lambda x: np.split(x, [3, 8], 2)),
    "expand_dims": _moves(lambda x: op.expand_dims(x, [1, -1]), lambda x: x[:, None, ..., None]),
    "squeeze": _moves(lambda x: op.squeeze(x, 1), lambda x: x[:, 0], ("n", 1, 16)),
    "flatten": _moves(op.flatten, np.ravel),
    "batch_flatten": _moves(op.nn.batch_flatten, lambda x: x.reshape(len(x), 96)),
    "reshape": _moves(lambda x: op.reshape(x, [_size(x) * 4, 24]), lambda x: x.reshape(-1, 24)),
    "permute_dims": _moves(lambda x: op.permute_dims(x, [2, 0, 1]), lambda x: x.transpose(2, 0, 1)),
    "layout_transform": _moves(
        lambda x: op.layout_transform(x, lambda i, j: (j // 4, i, j % 4)),
        lambda x: x.reshape(len(x), 16, 4).swapaxes(0, 1),
        _MATRIX,
    ),
    "flip": _moves(lambda x: op.flip(x, -1), lambda x: x[..., ::-1]),
    "repeat": _moves(lambda x: op.repeat(x, 3, 1), lambda x: x.repeat(3, 1)),
    "tile": _moves(lambda x: op.tile(x, [2, 1, 3]), lambda x: np.tile(x, [2, 1, 3])),
    "meshgrid": _moves(
        lambda *xs: op.meshgrid(xs, "xy"),
        lambda *xs: np.meshgrid(*xs, indexing="xy"),
        ("n",),
        (64,),
    ),
    "pixel_shuffle": _moves(
        lambda x: op.nn.pixel_shuffle(x, 2),
        lambda x: x.reshape(-1, 2, 2, 2, 3, 5).transpose(0, 1, 4, 2, 5, 3).reshape(-1, 2, 6, 10),
        ("n", 8, 3, 5),
    ),
    "pad": _padded("constant", "constant"),
    "pad_reflect": _padded("reflect", "reflect"),
    "pad_replicate": _padded("replicate", "edge"),
    "pad_circular": _padded("circular", "wrap"),
    "reverse_sequence": _moves(op.reverse_sequence, _reversed_heads, _CUBE, integers(("n",), 0, 7)),
    "strided_slice": _moves(
        lambda x: op.strided_slice(x, [1, 2], [-2, 1], [-99, 2**63 - 1], [-1, 3]),
        lambda x: x[:, -2::-1, 1::3],
    ),
    "dynamic_strided_slice": _moves(
        op.dynamic_strided_slice,
        lambda x, *_: x[:, -2::-1, 1::3],
        _CUBE,
        given([0, -2, 1]),
        given([2**40, -99, 99]),
        given([1, -1, 3]),
    ),
    "dynamic_strided_slice_of_nothing": _moves(
        op.dynamic_strided_slice,
        lambda x, *_: x[:, 9:3],
        _MATRIX,
        given([0, 9]),
        given([2**40, 3]),
        given([1, 1]),
    ),
    "slice_scatter": _moves(
        lambda x, part: op.slice_scatter(x, part, 3, 15, 4, 1), _with_slice, _MATRIX, ("n", 3)
    ),
    "take": _take("fast", -40, 40, lambda x, i: x[i]),
    "take_one": _moves(lambda x: op.take(x, relax.prim_value(-1), 1), lambda x: x[:, -1]),
    "take_clip": _take("clip", -99, 99, lambda x, i: x.take(i, 0, mode="clip")),
    "take_wrap": _take("wrap", -99, 99, lambda x, i: x.take(i, 0, mode="wrap")),
    "take_nan": _take("nan", 0, 99, lambda x, i: np.where(i[..., None] < 40, x[i % 40], np.nan)),
    "gather_elements": _moves(
        lambda x, i: op.gather_elements(x, i, 1),
        lambda x, i: np.take_along_axis(x, i, 1),
        _MATRIX,
        integers(("n", 40), -64, 64),
    ),
    "gather_nd": _moves(
        op.gather_nd, lambda x, i: x[i[:, 0], i[:, 1]], (7, 6, 16), integers(("n", 2), -6, 6)
    ),
    "index_tensor": _moves(
        lambda x, *at: op.index_tensor(x, at),
        lambda x, *at: x[at],
        (7, 6, 16),
        integers(("n", 1), -7, 7),
        integers((4,), -6, 6, "int32"),
    ),
    "index_put": _moves(
        lambda x, i, j, values: op.index_put(x, (i, j), values),
        _scattered(None, lambda *at: at),
        _MATRIX,
        Input(("n", 1), lambda _, shape: np.indices(shape)[0], "int64"),
        _DISTINCT,
        ("n", 4),
    ),
    "index_put_accumulate": _moves(
        lambda x, i, j, values: op.index_put(x, (i, j), values, True),
        _scattered(np.add, lambda *at: at),
        Input((3, 5), _UPDATES.fill),
        _REPEATED,
        _REPEATED,
        _UPDATES,
    ),
    "scatter_elements": _moves(
        lambda *args: op.scatter_elements(*args, axis=1),
        _scattered(None, _in_each_row),
        _MATRIX,
        _DISTINCT,
        ("n", 4),
    ),
    "scatter_elements_of_a_corner": _moves(
        op.scatter_elements,
        _scattered(None, lambda i: (i, np.arange(3))),
        (4, 9),
        given([[0, 1, 2], [3, -2, 0]]),
        (2, 3),
    ),
    "scatter_elements_add": _moves(
        lambda *args: op.scatter_elements(*args, 1, "add"),
        _scattered(np.add, _in_each_row),
        _COUNTS,
        _REPEATED,
        _UPDATES,
    ),
    "scatter_elements_max": _moves(
        lambda *args: op.scatter_elements(*args, 1, "max"),
        _scattered(np.maximum, _in_each_row),
        _COUNTS,
        _REPEATED,
        _UPDATES,
    ),
    "scatter_nd": _moves(
        op.scatter_nd,
        _scattered(None, lambda i: i[:, 0]),
        (7, 64),
        given([[5], [-1], [0]]),
        (3, 64),
    ),
    "scatter_nd_add": _moves(
        lambda *args: op.scatter_nd(*args, "add"),
        _scattered(np.add, lambda i: i[:, 0]),
        Input((3, 1), uniform(0, 1)),
        integers(("k", 1), -3, 3),
        _MANY_ONES,
        accuracy=Accuracy.OVERALL,
        empty="k",
    ),
    "take_backward": _moves(
        lambda grad, x, i: op.grad.take_backward(grad, x, i, 0),
        lambda grad, x, i: _scattered(np.add, lambda i: i)(np.zeros_like(x), i, grad),
        _MANY_ONES,
        (3, 1),
        integers(("k",), -3, 3),
        empty="k",
        edges=Edges.NONE,
    ),
    "checkpoints": _moves(
        lambda x: op.grad.no_grad(
            op.grad.end_checkpoint(relax.BlockBuilder.current().emit(op.grad.start_checkpoint(x)))
        ),
        lambda x: x,
    ),
}
