"""What Relax gets wrong before any TIR pass runs."""

import numpy as np
import pytest
from tvm import relax, tirx

import tvm_passes
from tests.semantics.programs import array, assert_same
from tvm_passes.execution.devices import STOCK


def model(operator, *shapes, dtype="float32"):
    builder = relax.BlockBuilder()
    inputs = [relax.Var(f"x{k}", relax.TensorType(s, dtype)) for k, s in enumerate(shapes)]
    with builder.function("main", inputs):
        with builder.dataflow():
            output = builder.emit_output(operator(*inputs))
        builder.emit_func_output(output)
    return builder.get()


def floored(x, y):
    by_constant = relax.op.floor_mod(x, relax.const(7, x.ty.dtype))
    return relax.Tuple([relax.op.floor_mod(x, y), relax.op.floor_divide(x, y), by_constant])


@pytest.mark.parametrize("dtype", ["float16", "float32", "int32"])
def test_floored_division_has_numpys_values(device, dtype):
    x, y = array(dtype, 6, 1, -1, -6, 0, 60000)[:, None], array(dtype, 7, -3, 2, 0)
    if dtype != "int32":
        y = np.append(y, array(dtype, 0.1, np.inf))
    with np.errstate(all="ignore"):
        wanted = x % y, x // y, x % 7
    assert_same(device.run(model(floored, x.shape, y.shape, dtype=dtype), x, y).returned, wanted)


def test_a_large_dividend_is_wrong_only_outside_the_context(llvm):
    mod, arguments = model(relax.op.floor_mod, [1], [1]), [array("float32", x) for x in (1e9, 7)]
    assert llvm.run(mod, *arguments).returned[0] == 6
    assert llvm.run(mod, *arguments, pipeline=STOCK).returned[0] != 6
    with tvm_passes.pass_context(options=tvm_passes.Options(protect_data=False)):
        assert llvm.run(mod, *arguments).returned[0] != 6


@pytest.mark.parametrize(
    ("operator", "shape", "result"),
    [
        (relax.op.negative, (6, 0), (6, 0)),
        (lambda x: relax.op.permute_dims(x * x), (tirx.Var("n", "int64"), 0), (0, 6)),
        (lambda x: relax.op.sum(x, 0), (6, 0), (0,)),
        (lambda x: relax.op.sum(relax.op.exp(x), 1), (6, 0), (6,)),
    ],
)
def test_tensors_with_no_elements(cuda, operator, shape, result):
    (out,) = cuda.run(model(operator, shape), np.zeros((6, 0), "float32")).returned
    assert out.shape == result
    assert not out.any()


def test_stock_cannot_schedule_them(emulator):
    with pytest.raises(RuntimeError, match="Divide by zero"):
        emulator.build(model(relax.op.negative, (6, 0)), STOCK)


def refused_in_bfloat16():
    def operators(x):
        op = relax.op
        return relax.Tuple([op.power(x, x), op.mod(x, x * x), op.isnan(x), op.isfinite(x)])

    return model(operators, [4], dtype="bfloat16")


def test_the_operators_that_stock_refuses_in_bfloat16(device):
    x = array("bfloat16", 2, -3, np.nan, np.inf)
    with np.errstate(all="ignore"):
        wanted = x**x, np.fmod(x, x * x), np.isnan(x), np.isfinite(x)
    assert_same(device.run(refused_in_bfloat16(), x).returned, wanted)
    with pytest.raises(RuntimeError, match="only applies to float"):
        device.build(refused_in_bfloat16(), STOCK)


def test_a_sum_of_one_term_gets_its_bias_once(cuda):
    shapes = (8, 1), (1, 40), (40,)
    mod = model(lambda x, w, bias: relax.op.matmul(x, w) + bias, *shapes)
    args = [np.ones(shape, "float32") for shape in shapes]
    assert (cuda.run(mod, *args).returned[0] == 2).all()
    assert (cuda.run(mod, *args, pipeline=STOCK).returned[0] == 3).all()
