"""32-bit kernels give the same values, and run only where every index fits."""

import numpy as np
import pytest
import tvm
from hypothesis import assume, given, settings
from hypothesis import strategies as st
from tvm import te, tirx
from tvm.script import tirx as T

import tvm_passes
from tests.indices.kernels import m, n, scheduled, source_of, transpose
from tests.proof.facts import facts_for
from tvm_passes import Options, ir
from tvm_passes.execution import sass
from tvm_passes.execution.devices import STOCK, Sparse
from tvm_passes.indices import nesting
from tvm_passes.pipeline.table import BY_SWITCH

FAST, FALLBACK = ["main_kernel"], ["main_kernel_1"]
SIZES = [(0, 3), (3, 0), (1, 1), (1, 37), (37, 1), (7, 13), (16, 64), (127, 2)]


@pytest.mark.parametrize(
    "make",
    [
        transpose,
        lambda: transpose(lanes=4),
        lambda: transpose(*(tirx.Var(x, "int32") for x in "nm")),
    ],
    ids=["int64", "vectors", "int32"],
)
def test_matches_numpy_and_stock(cuda, make):
    ours, stock = cuda.build(make()), cuda.build(make(), STOCK)
    assert sass.kernels(ours.source)["main_kernel"].divisions == 0
    assert "asm" not in source_of(ours)
    for shape in SIZES:
        a = np.arange(np.prod(shape), dtype="int32").reshape(shape)
        out = np.full(shape[::-1], -1, "int32")
        result = ours(a, out)
        np.testing.assert_array_equal(result.args[1], a.T)
        assert result.kernels == (FAST if a.size else [])
        if a.size:
            np.testing.assert_array_equal(result.args[1], stock(a, out).args[1])


@pytest.mark.parametrize(
    "switch", ["fold_div_mod", "narrow_indices", "expand_index_division", "skip_empty_launches"]
)
def test_each_pass_can_be_left_out(cuda, traced, switch):
    with tvm_passes.trace() as trace:
        program = cuda.build(transpose(), options=Options(**{switch: False}))
    name = BY_SWITCH[switch].name
    assert name in traced.passes["main"] and name not in trace.passes["main"]
    for shape in [(7, 13), (0, 2)]:
        a = np.arange(np.prod(shape), dtype="int32").reshape(shape)
        result = program(a, np.zeros(shape[::-1], "int32"))
        np.testing.assert_array_equal(result.args[1], a.T)
    assert bool(result.kernels) == (switch == "skip_empty_launches")


@T.prim_func(s_tir=True)
def hashed(handle: T.handle):
    n = T.int64()
    out = T.match_buffer(handle, (n,), "int64")
    for i in T.thread_binding(n, "blockIdx.x"):
        out[i] = i * 100000007 // 1000000009 + (i - 5) // n


def test_every_subexpression_must_fit(cuda):
    program = cuda.build(hashed)
    for size, kernel in ((1, 0), (22, 0), (23, 1), (50, 1)):  # 21 * 100000007 is the last that fits
        result, i = program(np.zeros(size, "int64")), np.arange(size)
        np.testing.assert_array_equal(result.args[0], i * 100000007 // 1000000009 + (i - 5) // size)
        assert result.kernels == [("hashed_kernel", "hashed_kernel_1")[kernel]]


def test_both_sides_of_the_guard_in_a_buffer_of_over_2_to_the_31(cuda):
    a = te.placeholder((n, m), "uint8", "A")
    program = cuda.build(scheduled(a, te.compute((n,), lambda i: a[i, m - 1], "out")))
    for rows, kernels in ((32, FAST), (2016, FAST), (2049, FALLBACK)):
        cells = {(row + 1) * 2**20 - 1: 7 + k for k, row in enumerate((0, rows - 1))}
        result = program(Sparse((rows, 2**20), "uint8", cells), np.ones(rows, "uint8"))
        assert result.args[1].tolist() == [7, *[0] * (rows - 2), 8]
        assert result.kernels == kernels


@pytest.fixture(scope="module")
def traced():
    with tvm_passes.trace() as trace:
        tvm.tirx.build(transpose(), {"kind": "cuda", "arch": "sm_90"}, "tvm_passes")
    return trace


@settings(max_examples=200, deadline=None, derandomize=True)
@given(st.integers(0, 40), st.integers(0, 40), st.integers(-1, 1))
def test_the_guard_is_safe_and_not_timid(traced, row_bits, column_bits, nudge):
    rows, columns = 2**row_bits + nudge, 2**column_bits
    assume(rows * columns < 2**42)  # beyond that, the grid is launched in very many parts
    kernels = traced.kernels("main", n=rows, m=columns)
    if rows * columns >= 2**31:
        assert set(kernels) == set(FALLBACK)
    elif rows * columns <= 2**29 and (rows >= 32 or columns <= 2**24):
        assert kernels == (FAST if rows else [])


def test_the_compiled_guard_agrees_with_the_trace_at_huge_sizes(emulator, traced):
    program = emulator.build(transpose(dtype="int8"))
    for rows, columns in [(2**15, 2**15), (2**16, 2**15), (2**33, 1), (1, 2**33), (0, 2**62)]:
        launches = program.launches(
            Sparse((rows, columns), "int8"), Sparse((columns, rows), "int8")
        )
        assert [x.kernel for x in launches] == traced.kernels("main", n=rows, m=columns)


def test_one_version_where_bounds_prove_the_check_or_nothing_is_gained(emulator):
    @T.prim_func(s_tir=True)
    def bounded(handle: T.handle):
        n = T.int64()
        out = T.match_buffer(handle, (n,), "int64")
        for i in T.thread_binding(T.min(n, T.int64(64)), "threadIdx.x"):
            out[i * 2] = i

    sizes32 = (tirx.Var(name, "int32") for name in "nm")
    for func in (bounded, transpose(T.int64(7), T.int64(13)), transpose(*sizes32)):
        assert len(sass.kernels(emulator.build(func).source)) == 1
    assert "int64_t)threadIdx.x) *" not in emulator.build(bounded).source


def test_a_loaded_index_keeps_all_its_bits(cuda):
    table, keys = te.placeholder((7, m), "int32", "table"), te.placeholder((n,), "int64", "keys")
    func = scheduled(table, keys, te.compute((n, m), lambda i, j: table[keys[i] % 7, j], "out"))
    rows, at = np.arange(21, dtype="int32").reshape(7, 3), np.array([2**40 + 1, -(2**35), 3])
    result = cuda.run(func, rows, at, np.zeros((3, 3), "int32"))
    np.testing.assert_array_equal(result.args[2], rows[at % 7])
    assert result.kernels == FAST


def test_vector_loads_stay_vector_loads(cuda):
    a = te.placeholder((n, m, 4), "float32", "A")
    func = scheduled(a, te.compute((m, n, 4), lambda j, i, k: a[i, j, k], "out"), lanes=4)
    program, x = cuda.build(func), np.arange(140, dtype="float32").reshape(5, 7, 4)
    assert "*(float4*)(A_ptr" in source_of(program)
    out = program(x, np.zeros((7, 5, 4), "float32")).args[1]
    np.testing.assert_array_equal(out, x.transpose(1, 0, 2))


def test_a_negative_scalar_index_takes_the_fallback(cuda):
    @T.prim_func(s_tir=True)
    def main(k: T.int64, out: T.Buffer((T.int64(8),), "int64")):
        for t in T.thread_binding(T.int64(1), "threadIdx.x"):
            for i in range(k + 4):
                out[i + t] = (i + k) // 3

    program = cuda.build(main)
    for k, kernels in ((4, FAST), (-2, FALLBACK)):
        result = program(k, np.zeros(8, "int64"))
        assert result.args[1][: k + 4].tolist() == [(i + k) // 3 for i in range(k + 4)]
        assert result.kernels == kernels


def test_checks_of_one_variable_are_not_merged_across_a_new_binding_of_it():
    buffer, x = tirx.decl_buffer((n,), "float32"), tirx.Var("x", "int64")
    check = tirx.IfThenElse(x < n, tirx.BufferStore(buffer, tirx.exp(buffer[x]), [x]), None)
    facts = facts_for([n, m]).with_binding(x, m)
    again = tirx.Bind(x, m + 1)
    rebound = [(again, ir.no_op(), facts), (check, check, facts.with_binding(x, m + 1))]
    assert type(nesting.nest([(check, check, facts)] * 2)) is tirx.IfThenElse
    assert type(nesting.nest([(check, check, facts), *rebound])) is tirx.SeqStmt


def test_an_empty_scope_is_skipped_but_not_the_work_beside_it():
    @T.prim_func(s_tir=True)
    def main(k: T.int32, out: T.Buffer((2,), "int32")):
        with T.launch_thread("blockIdx.x", 1):
            out[0] = 5
            with T.launch_thread("threadIdx.x", k):
                out[1] = 6

    launch = tvm_passes.transform.SkipEmptyLaunches()(tvm.IRModule({"f": main}))["f"].body
    store, scope = launch.body.seq
    assert type(store) is tirx.BufferStore
    assert str(scope.body.condition) == "0 < k"


@pytest.mark.parametrize("thread", ["threadIdx.x", "blockIdx.y"])
def test_work_beside_an_empty_thread_loop_is_done_and_the_loop_is_not(cuda, thread):
    @T.prim_func(s_tir=True)
    def main(k: T.int64, out: T.Buffer((2, 2), "int32")):
        for i in T.thread_binding(2, "blockIdx.x"):
            out[i, 0] = 5
            for _ in T.thread_binding((k + 3) // 4, thread):
                out[i, 1] = 6

    program = cuda.build(main)
    for k, row in ((0, [5, 0]), (1, [5, 6])):
        assert program(k, np.zeros((2, 2), "int32")).args[1].tolist() == [row, row]


@pytest.mark.parametrize(
    ("row", "expected"),
    [
        (lambda i, n, k: tirx.Select(i < 2, i * 8, (n - 1 - i) * 8), [0, 1, 2, 1, 0]),
        (lambda i, n, k: tirx.min(i * 8, (n - 1 - i) * 8), [0, 1, 2, 1, 0]),
        (lambda i, n, k: tirx.min(k[i].astype("int64") * 8, i * 8), [0, 1, 2, 3, 3]),
    ],
    ids=["select", "min", "loaded"],
)
def test_alignment_stays_in_sight_through_a_choice(cuda, row, expected):
    @T.prim_func(s_tir=True)
    def func(k: T.handle, a: T.handle, b: T.handle):
        n = T.int64()
        K, A = T.match_buffer(k, (n,), "int32"), T.match_buffer(a, (n * 16,), "float16")
        B = T.match_buffer(b, (n * 16,), "float16")
        for i in T.thread_binding(n, "blockIdx.x"):
            for v in T.vectorized(T.int64(8)):
                B[i * 8 + v] = A[row(i, n, K) + v]

    x = np.arange(80, dtype="float16")
    result = cuda.run(func, np.full(5, 3, "int32"), x, np.zeros_like(x))
    np.testing.assert_array_equal(result.args[2][:40], x.reshape(10, 8)[expected].ravel())
    assert result.kernels == ["func_kernel"]


@pytest.mark.parametrize("dtype", ["int32", "int64"])
def test_a_loaded_row_is_addressed_in_32_bits_while_the_table_is_small(cuda, dtype):
    rows, columns = (tirx.Var(name, dtype) for name in ("rows", "columns"))
    table, keys = te.placeholder((rows, columns), "uint8", "table"), te.placeholder((2,), "int64")
    out = te.compute((2, 4), lambda i, j: table[keys[i] - 2**40, j], "out")
    program = cuda.build(scheduled(table, keys, out))
    for count, kernels in ((2, FAST), (2047, FAST), (2050, FALLBACK)):
        big = Sparse((count, 2**20), "uint8", {3: 7, (count - 1) * 2**20 + 1: 8})
        result = program(big, np.array([0, count - 1]) + 2**40, np.ones((2, 4), "uint8"))
        assert result.args[2].tolist() == [[0, 0, 0, 7], [0, 8, 0, 0]]
        assert result.kernels == kernels


def test_the_parts_of_a_loaded_address_may_overflow_32_bits(cuda):
    @T.prim_func(s_tir=True)
    def main(k: T.Buffer((3,), "int64"), out: T.Buffer((T.int64(8), T.int64(4)), "int32")):
        for t in T.thread_binding(T.int64(4), "threadIdx.x"):
            out[k[0] * k[1] + k[2] // T.int64(2**33), t] = 1

    result = cuda.run(main, np.array([2**20, 2**9, (5 - 2**29) * 2**33]), np.zeros((8, 4), "int32"))
    assert result.args[1].sum(axis=1).tolist() == [0, 0, 0, 0, 0, 4, 0, 0]


def test_rows_of_allocated_and_strided_buffers_are_gathered_in_32_bits(cuda):
    @T.prim_func(s_tir=True)
    def main(a: T.handle, k: T.Buffer((2,), "int32"), out: T.Buffer((2,), "int32")):
        n, m, step = T.int32(), T.int32(), T.int32()
        x = T.match_buffer(a, (n, m), "int32", strides=(step, 1))
        copy = T.sblock_alloc_buffer((n, m), "int32")
        for i in T.thread_binding(n, "blockIdx.x"):
            for j in range(m):
                copy[i, j] = x[i, j]
        for t in T.thread_binding(2, "threadIdx.x"):
            out[t] = copy[k[t], t] + x[k[t], t] * 10

    program = cuda.build(main)
    result = program(np.arange(6, dtype="int32").reshape(3, 2), *[np.array([2, 1], "int32")] * 2)
    assert result.args[2].tolist() == [44, 33]
    assert "int64_t" not in source_of(program, result.kernels[-1])
