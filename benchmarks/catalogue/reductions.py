"""Reductions, scans, sorting and products."""

import functools
from collections.abc import Callable
from typing import Any

import numpy as np
from tvm import relax
from tvm.relax import op

from benchmarks.catalogue.rows import Accuracy, Edges, Input, Row, integers, normal, uniform

EXACT, EACH, OVERALL = Accuracy
Function = Callable[..., Any]
_ROWS = Input(("n", "k"), normal(20, 1))  # a long row's sum is past float16's range
_COLUMNS = Input(("k", "n"), _ROWS.fill)
_NEAR_ONE = Input(("n", "k"), lambda rng, shape: 2.0 ** rng.uniform(-0.01, 0.01, shape))
_TIES = Input(("n", "k"), lambda rng, shape: rng.integers(-9, 9, shape) * 0.5)
_SHORT_TIES = Input(("n", 200), _TIES.fill)  # long enough for a merge, after a block's own sort
_LIMITS = Input(("n", 5), lambda _, shape: np.indices(shape)[0] % 2 * 255, "uint8")


def _along(name: str, twin: Function, x: Input, axis: Any, accuracy: Accuracy, empty: str) -> Row:
    function = functools.partial(getattr(op, name), axis=axis)
    return Row(function, functools.partial(twin, axis=axis), [x], accuracy, empty=empty)


ROWS: dict[str, Row] = {}
for _name, _twin in ("sum", np.sum), ("mean", np.mean), ("variance", np.var), ("std", np.std):
    ROWS[_name] = _along(_name, _twin, _ROWS, 1, OVERALL, "nk")
for _name in ("max", "min", "argmax", "argmin"):
    ROWS[_name] = _along(_name, getattr(np, _name), _TIES, 1, EXACT, "n")
    ROWS[f"{_name}_at_the_limits"] = _along(_name, getattr(np, _name), _LIMITS, 1, EXACT, "n")
for _name, _accuracy in ("sum", OVERALL), ("mean", OVERALL), ("max", EXACT), ("argmax", EXACT):
    ROWS[f"{_name}_of_columns"] = _along(_name, getattr(np, _name), _COLUMNS, 0, _accuracy, "n")
    ROWS[f"{_name}_of_all"] = _along(_name, getattr(np, _name), _ROWS, None, _accuracy, "")
for _name, _accuracy in ("mean", OVERALL), ("max", EXACT):
    _planes = Input((2, "n", "k"), _ROWS.fill)
    ROWS[f"{_name}_of_outer_axes"] = _along(
        _name, getattr(np, _name), _planes, (0, 2), _accuracy, "n"
    )


def _shifted_sums(x: np.ndarray) -> np.ndarray:
    return np.pad(x.cumsum(1), ((0, 0), (1, 0)))[:, :-1]


def _descending(x: np.ndarray) -> np.ndarray:
    """The order in which NaN comes first, and ties keep their places."""
    return np.lexsort((-np.nan_to_num(x), ~np.isnan(x)))


def _largest(x: np.ndarray) -> list[np.ndarray]:
    return [np.take_along_axis(x, order := _descending(x)[:, :5], 1), order]


def _median(x: np.ndarray) -> list[np.ndarray]:
    """PyTorch's: the lower of two middle values, or the first NaN."""
    middle = x.argsort(1, kind="stable")[:, (x.shape[1] - 1) // 2]
    place = np.where(np.isnan(x).any(1), x.argmax(1), middle)
    return [x[np.arange(len(x)), place], place]


def _sampled(weights: np.ndarray, draws: np.ndarray, rows: np.ndarray) -> np.ndarray:
    return (weights.cumsum(1)[rows[:, 0]] <= draws).sum(1, keepdims=True)


_SIGNED = Input(("n", "k"), uniform(-0.5, 1))
_FLAGS = integers(("n", 2), 0, 2, "bool")
_BOUNDARIES = Input((9,), lambda *_: np.arange(-4, 5))
_BYTES = integers(("n", 128), -128, 128, "int8"), integers((128, 128), -128, 128, "int8")

ROWS |= {
    "any": _along("max", np.max, _FLAGS, 1, EXACT, "n"),
    "all": _along("min", np.min, _FLAGS, 1, EXACT, "n"),
    "argmax_of_flags": _along("argmax", np.argmax, _FLAGS, 1, EXACT, "n"),
    "prod": _along("prod", np.prod, _NEAR_ONE, 1, OVERALL, "nk"),
    "cumsum": _along("cumsum", np.cumsum, _SIGNED, 1, OVERALL, "nk"),
    "cumsum_of_columns": _along("cumsum", np.cumsum, Input((300, "n")), 0, OVERALL, "n"),
    "cumsum_exclusive": Row(
        lambda x: op.cumsum(x, 1, exclusive=True), _shifted_sums, [("n", 300)], OVERALL
    ),
    "cumsum_of_a_mask": Row(
        lambda x: op.cumsum(x, 1, "int64"),
        lambda x: x.cumsum(1),
        [integers(("n", 300), 0, 2, "bool")],
    ),
    "cumsum_of_a_short_axis": _along("cumsum", np.cumsum, Input((1, "n")), 0, OVERALL, "n"),
    "mean_of_bytes": Row(
        lambda x: op.mean(x, 1), lambda x: x.mean(1) // 1, [integers(("n", 300), 0, 256, "uint8")]
    ),
    "cumprod": _along("cumprod", np.cumprod, Input(("n", 300), _NEAR_ONE.fill), 1, OVERALL, "n"),
    "sort": Row(op.sort, np.sort, [_SHORT_TIES]),
    "sort_descending": Row(
        lambda x: op.sort(x, 0, descending=True), lambda x: np.sort(x, 0)[::-1], [(9, "n")]
    ),
    "argsort": Row(op.argsort, lambda x: x.argsort(kind="stable"), [_SHORT_TIES]),
    "topk": Row(lambda x: op.topk(x, 5), _largest, [_SHORT_TIES]),
    "median": Row(lambda x: op.median(x, [1]), _median, [_SHORT_TIES]),
    "median_of_all": Row(
        op.median, lambda x: _median(x.reshape(1, -1))[0][0], [("n", 10)], empty=""
    ),
    "median_of_two_axes": Row(
        lambda x: op.median(x, [0, 2]),
        lambda x: _median(x.swapaxes(0, 1).reshape(x.shape[1], 12))[0],
        [(3, "n", 4)],
    ),
    "bucketize": Row(op.bucketize, lambda x, b: b.searchsorted(x), [_SHORT_TIES, _BOUNDARIES]),
    "bucketize_right": Row(
        lambda x, b: op.bucketize(x, b, right=True),
        lambda x, b: b.searchsorted(x, "right"),
        [_SHORT_TIES, _BOUNDARIES],
    ),
    "multinomial_from_uniform": Row(
        op.multinomial_from_uniform,
        _sampled,
        [
            Input((2, 4096), lambda _, shape: np.full(shape, 2.0**-12)),
            Input(
                ("n", 1), lambda rng, shape: (rng.integers(0, 4096, shape) + 0.5) / 4096, "float32"
            ),
            integers(("n", 1), 0, 2),
        ],
        edges=Edges.NONE,
    ),
    "collapse_sum_to": Row(
        lambda x: op.collapse_sum_to(x, [1, 3]),
        lambda x: x.sum(0)[None],
        [Input(("k", 3), uniform(0, 1))],
        OVERALL,
        empty="k",
        constant="k",
    ),
    "collapse_sum_like": Row(
        op.collapse_sum_like, lambda x, _: x.sum(0), [("n", 64), (64,)], OVERALL, constant="n"
    ),
    "matmul": Row(
        op.matmul, np.matmul, [_SIGNED, Input(("k", 8), uniform(0, 1))], OVERALL, empty="nk"
    ),
    "matmul_batched": Row(op.matmul, np.matmul, [("n", 2, 9, 40), (2, 40, 24)], OVERALL),
    "matmul_by_a_vector": Row(
        op.matmul, np.matmul, [_SIGNED, Input(("k",), uniform(0, 1))], OVERALL, empty="nk"
    ),
    "linear_of_one_row": Row(
        op.linear,
        lambda x, w: x @ w.T,
        [Input((1, "k"), uniform(0, 1)), _SIGNED],
        OVERALL,
        Edges.NONE,
    ),
    "matmul_of_vectors": Row(
        op.matmul, np.matmul, [Input(("k",), uniform(0, 1))] * 2, OVERALL, empty="k"
    ),
    "matmul_int8": Row(
        lambda a, b: op.matmul(a, b, out_dtype="int32"), lambda a, b: a.astype(int) @ b, _BYTES
    ),
    "einsum": Row(
        lambda *xs: op.einsum(relax.Tuple(xs), "ik,jk->ji"),
        lambda a, b: b @ a.T,
        [_SIGNED, Input((8, "k"), uniform(0, 1))],
        OVERALL,
    ),
    "einsum_of_three": Row(
        lambda *xs: op.einsum(relax.Tuple(xs), "ij,jk,ik->i"),
        functools.partial(np.einsum, "ij,jk,ik->i"),
        [("n", 24), (24, 40), ("n", 40)],
        OVERALL,
        Edges.NONE,
    ),
    "outer": Row(op.outer, np.outer, [("n",), (64,)]),
}
