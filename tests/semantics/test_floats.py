"""Floats keep their rounding, their NaNs and the sign of their zeros."""

from math import inf, nan

import numpy as np
import pytest
import tvm
from tvm import tirx
from tvm.tirx import EQ, LT, NE, Add, Cast, Mul, Not, Select, Sub

import tvm_passes
from tests.fuzz.scalars import FLOATS, numpy_type
from tests.semantics.programs import all_pairs, array, check, constant, elementwise
from tvm_passes.execution import toolchain


def specials(dtype):
    return array(dtype, nan, inf, -inf, 0.0, -0.0, 1.0, 0.3, -2.5, 3000.0, 1e-3)


@pytest.mark.parametrize("dtype", FLOATS)
def test_nothing_cancels_or_reassociates(device, dtype):
    def formulas(x, y):
        big, zero = constant(4096.0, x), constant(0.0, x)
        return Sub(Add(x, y), y), Sub(Add(x, big), big), Sub(x, x), Mul(x, zero), Add(x, zero)

    def reference(x, y):
        big, zero = x.dtype.type(4096), x.dtype.type(0)
        return (x + y) - y, (x + big) - big, x - x, x * zero, x + zero

    check(device, all_pairs(specials(dtype)), formulas, reference)


@pytest.mark.parametrize(("dtype", "lanes"), [*((dtype, 1) for dtype in FLOATS), ("float32", 4)])
def test_comparisons_know_nan(device, dtype, lanes):
    def formulas(x, y):
        tests = [EQ(x, x), NE(x, x), NE(x, y), tirx.LE(x, x)] + [Not(LT(x, y))] * (lanes == 1)
        return [Cast("int32", test) for test in tests]

    def reference(x, y):
        tests = [x == x, x != x, x != y, x <= x] + [~(x < y)] * (lanes == 1)
        return [test.astype("int32") for test in tests]

    check(device, all_pairs(specials(dtype)), formulas, reference, lanes)


def test_an_else_branch_learns_no_order(device):
    def formulas(x, y):
        return [Select(LT(x, y), 0, Select(tirx.LE(y, x), 1, 2))]

    def reference(x, y):
        return [np.where(x < y, 0, np.where(y <= x, 1, 2)).astype("int32")]

    check(device, all_pairs(specials("float32")), formulas, reference)


def test_the_two_zeros_are_different_constants(device):
    def formulas(x):
        return [Select(LT(x, constant(0.5, x)), constant(-0.0, x), constant(0.0, x))]

    check(device, [array("float32", 0, 1)], formulas, lambda _: [array("float32", -0.0, 0.0)])


def test_a_small_float64_constant_keeps_its_digits(device):
    tiny = 2.0**-60 / 3
    check(
        device, [specials("float64")], lambda x: [Mul(x, constant(tiny, x))], lambda x: [x * tiny]
    )


def test_a_cast_to_bfloat16_rounds(device):
    bits = array("uint32", 0x3F808000, 0x3F818000, 0x3F808001, 0x7F7FFFFF, 0x7FFFFFFF, 0xFFFFFFFF)
    check(
        device,
        [bits.view("float32")],
        lambda x: [Cast("float32", Cast("bfloat16", x))],
        lambda x: [x.astype(numpy_type("bfloat16")).astype("float32")],
    )


@pytest.mark.parametrize("lanes", [1, 4])
def test_llvm_keeps_its_fused_multiply_adds(llvm, lanes):
    def formulas(x, y):
        return x * y + x, y + x * constant(3.0, x), (x + y) * (x - y) + tirx.floor(y)

    x = np.zeros(8, "float32")
    func = elementwise(llvm, [x, x], [x, x, x], formulas, lanes).with_attr("global_symbol", "main")
    target = {"kind": "llvm", "opt-level": 0}
    stock, ours = (
        tirx.build(func, target, name).inspect_source() for name in ("default", "tvm_passes")
    )
    fused = "@llvm.fmuladd"
    assert ours.count(fused) == stock.count(fused) >= 3


def test_relax_folds_constants_by_the_same_contract():
    def folded(formula, *arrays):
        builder = tvm.relax.BlockBuilder()
        dtype = str(arrays[0].dtype)
        buffers = [tirx.decl_buffer((2,), dtype, name) for name in ("x", "y", "out")]
        i = tirx.Var("i", "int32")
        store = tirx.BufferStore(buffers[2], formula(buffers[0][i], buffers[1][i]), [i])
        func = tirx.PrimFunc(buffers, tirx.For(i, 0, 2, tirx.ForKind.SERIAL, store))
        symbol = builder.add_func(func.with_attr("s_tir", True), "kernel")
        with builder.function("main", []):
            constants = [tvm.relax.const(a) for a in arrays]
            call = tvm.relax.call_tir(symbol, constants, tvm.relax.TensorType((2,), dtype))
            builder.emit_func_output(builder.emit(call))
        with tvm_passes.pass_context():
            mod = tvm.relax.transform.FoldConstant()(builder.get())
        result = mod["main"].body.body
        return (result.data if hasattr(result, "data") else result.value).numpy().tolist()

    x, big = array("float32", 0.3, 1.5), array("float32", 12582912, 12582912)
    assert folded(lambda a, b: Sub(Add(a, b), b), x, big) == [0.0, 2.0]
    assert folded(tirx.FloorDiv, array("int32", 7, -(2**31)), array("int32", 0, -1)) == [
        0,
        -(2**31),
    ]


@pytest.mark.parametrize(
    ("dtype", "lanes"), [*((dtype, 1) for dtype in FLOATS), ("float32", 4), ("float16", 8)]
)
def test_max_and_min_keep_a_nan(device, dtype, lanes):
    def formulas(x, y):
        six = constant(6.0, x)
        pairs = (x, y), (x, six), (six, x), (x, constant(nan, x))
        return [kind(*pair) for kind in (tirx.Max, tirx.Min) for pair in pairs]

    def reference(x, y):
        six = x.dtype.type(6)
        pairs = (x, y), (x, six), (six, x), (x, x.dtype.type(nan))
        return [pick(*pair) for pick in (np.maximum, np.minimum) for pair in pairs]

    values = array(dtype, nan, inf, -inf, 0.0, 7.0, 0.3, -2.5, -nan)
    check(device, all_pairs(values), formulas, reference, lanes)


@pytest.mark.parametrize("dtype", ["float16", "float32"])
def test_max_keeps_a_nan_on_a_gpu_without_the_instruction(emulator, dtype):
    x, y = all_pairs(array(dtype, nan, 1, -2))
    func = elementwise(emulator, [x, y], [x], lambda a, b: [tirx.Max(a, b)])
    program = emulator.build(func, target=toolchain.cuda_target("sm_75"))
    assert toolchain.compile_cubin(program.source, "sm_75")
    np.testing.assert_array_equal(program(x, y, x).args[2], np.maximum(x, y))
