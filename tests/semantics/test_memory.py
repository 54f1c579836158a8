"""What was learnt from a load ends at a store, and loaded indices are right and cheap."""

import numpy as np
import pytest
import tvm
from tvm import tirx
from tvm.tirx import BufferStore, SeqStmt

from tests.semantics.programs import array, buffers_like, kernel
from tvm_passes import Options
from tvm_passes.execution import sass
from tvm_passes.execution.devices import Sparse

SERIAL = tirx.ForKind.SERIAL


def run(device, arrays, body, extent=1, lanes=1):
    buffers = buffers_like(arrays)
    func = kernel(device, buffers, lambda i: body(i, *buffers), extent, lanes)
    return [a.tolist() for a in device.run(func, *arrays).args]


def test_a_bound_ends_at_a_store(device):
    def body(i, a):
        again = SeqStmt([BufferStore(a, a[i] + 10, [i]), BufferStore(a, a[i] // 4, [i])])
        return tirx.IfThenElse(tirx.all(a[i] >= 0, a[i] < 4), again, None)

    assert run(device, [array("int32", 2, 3, 9)], body, 3) == [[3, 3, 9]]


def test_a_condition_ends_at_a_store_that_may_alias(device):
    def body(_, flags, at, out):
        test = flags[0] > 0
        report = BufferStore(out, tirx.Select(test, 1, 2), [0])
        return tirx.IfThenElse(test, SeqStmt([BufferStore(flags, 0, [at[0]]), report]), None)

    assert run(device, [array("int32", 5, 5), array("int32", 0), array("int32", 0)], body)[2] == [2]


def test_an_assertion_ends_at_a_store(llvm):
    @tvm.script.tirx.prim_func(s_tir=True)
    def main(a: tvm.script.tirx.Buffer((2,), "int32")):
        assert a[0] == 3, "three"
        a[0] = a[1]
        a[1] = a[0] + 1

    assert llvm.run(main, array("int32", 3, 20)).args[0].tolist() == [20, 21]


def test_a_condition_is_not_hoisted_out_of_a_loop_that_changes_it(device):
    k = tirx.Var("k", "int32")

    def body(_, a):
        step = tirx.IfThenElse(a[0] < 3, BufferStore(a, a[0] + 1, [0]), None)
        return tirx.For(k, 0, 10, SERIAL, step)

    assert run(device, [array("int32", 0)], body) == [[3]]


def test_a_loop_reads_its_bounds_once(device):
    k = tirx.Var("k", "int32")

    def body(_, limits, out):
        stores = [BufferStore(limits, 0, [n]) for n in range(2)] + [BufferStore(out, k, [k])]
        return tirx.For(k, limits[0], limits[1], SERIAL, SeqStmt(stores))

    assert run(device, [array("int32", 1, 3), np.full(5, -1, "int32")], body)[1] == [
        -1,
        1,
        2,
        3,
        -1,
    ]


def test_a_vector_is_loaded_again_after_a_store(device):
    def body(i, a):
        return SeqStmt([BufferStore(a, tirx.floor(a[i]) * k, [i]) for k in (1.5, 2.0)])

    assert run(device, [array("float32", 1, 2, 3, 5)], body, 4, lanes=4) == [[2, 6, 8, 14]]


@pytest.mark.parametrize(
    ("dtype", "keys", "index"),
    [
        ("int64", [2**40 + 3, -(2**62), 2**32], lambda k, c: k % c(7)),
        ("int32", [2**31 - 1, 123456789, -5], lambda k, c: k * c(1103515245) % c(7)),
        ("int32", [2**30, -(2**31), 2**30 + 1], lambda k, c: k * c(4) + c(1)),
        ("uint8", [56, 57, 60], lambda k, c: k + c(200)),
        ("int32", [2**31 - 1, -(2**31), 3], lambda k, c: (k + c(2)) // c(2**30) + c(2)),
    ],
)
def test_a_loaded_index_keeps_its_bits_and_wraps(device, dtype, keys, index):
    keys, table = array(dtype, *keys), np.arange(7, dtype="int32") * 10

    def body(i, keys, table, out):
        return BufferStore(out, table[index(keys[i], lambda c: tirx.const(c, dtype))], [i])

    expected = table[index(keys, keys.dtype.type)].tolist()
    assert run(device, [keys, table, np.zeros(3, "int32")], body, 3)[2] == expected


def test_a_loop_over_the_rows_of_a_huge_buffer_is_widened(device):
    table, out = (
        tirx.decl_buffer((2050, 2**20), "uint8", "table"),
        tirx.decl_buffer((2050,), "uint8"),
    )
    func = kernel(device, [table, out], lambda i: BufferStore(out, table[i, 5], [i]), 2050)
    huge = Sparse((2050, 2**20), "uint8", {2049 * 2**20 + 5: 22})
    assert device.run(func, huge, np.ones(2050, "uint8")).args[1].tolist() == [0] * 2049 + [22]


def gather_rows(cuda, address):
    rows, table, out = buffers_like([array("int32", *range(8)), *[np.zeros(1024, "float32")] * 2])
    return kernel(
        cuda, [rows, table, out], lambda i: BufferStore(out, table[address(rows, i)], [i]), 1024, 4
    )


@pytest.mark.parametrize(
    "address",
    [
        lambda rows, i: rows[i // 128] * 128 + i % 128,
        pytest.param(
            lambda rows, i: (rows[i // 128] % 4 + rows[0]) * 128 + i % 128, marks=pytest.mark.slow
        ),
        lambda rows, i: rows[i // 128] * 128 + i % 128 + rows[0] * 4,
    ],
)
def test_a_gather_costs_no_more_and_stays_a_vector_load(emulator, address):
    func = gather_rows(emulator, address)
    plain, protected = (
        next(
            iter(sass.kernels(emulator.build(func, options=options).source, arch="sm_90").values())
        )
        for options in (Options(protect_data=False), Options())
    )
    assert "LDG.E.128" in protected.text
    assert protected.instructions <= plain.instructions + 1


def test_a_vectorised_loop_moves_booleans(device):
    def body(i, x, flags, out):
        return BufferStore(out, tirx.And(x[i] < 3.0, flags[i]), [i])

    arrays = [array("float32", 1, 2, 2, 4), array("bool", 1, 0, 1, 1), array("bool", 0, 1, 0, 1)]
    assert run(device, arrays, body, 4, lanes=4)[2] == [True, False, True, False]
