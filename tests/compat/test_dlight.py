"""Functions that ScheduleKernels leaves to DLight, and that DLight alone gets wrong."""

import numpy as np
import pytest
from tvm.relax import op

from tests.schedules.reducing import LENGTH, ROWS, model
from tvm_passes.execution import toolchain
from tvm_passes.execution.devices import STOCK

slow = pytest.mark.slow


def int8_product(left, right):
    return model(lambda a, b: op.matmul(a, b, out_dtype="int32"), (left, "int8"), (right, "int8"))


@slow
@pytest.mark.parametrize(
    ("declared", "sizes"),
    [((128, 128), [(128, 128)]), ((ROWS, LENGTH), [(70, 5), (3, 16), (130, 83)])],
    ids=["constant", "symbolic"],
)
def test_an_int8_product_runs_on_tensor_cores(cuda, declared, sizes):
    program, rng = cuda.build(int8_product(declared, (declared[1], 131))), np.random.default_rng(0)
    assert "wmma::mma_sync" in program.source
    toolchain.compile_cubin(program.source)
    for rows, depth in sizes:
        a, b = (rng.integers(-128, 128, shape, "int8") for shape in [(rows, depth), (depth, 131)])
        assert np.array_equal(program(a, b).returned[0], a.astype("int32") @ b)


@slow
def test_stock_still_cannot_build_it(emulator):
    with pytest.raises(RuntimeError, match="fragment_info_"):
        emulator.build(int8_product((128, 128), (128, 128)), STOCK)


@pytest.mark.parametrize(
    ("operator", "shape", "result"),
    [
        (op.negative, (6, 0), (6, 0)),
        (lambda x: op.permute_dims(x * x), (ROWS, 0), (0, 6)),
        (lambda x: op.sum(x, 0), (6, 0), (0,)),
        (lambda x: op.sum(op.exp(x), 1), (6, 0), (6,)),
    ],
)
def test_tensors_with_no_elements(cuda, operator, shape, result):
    (out,) = cuda.run(model(operator, (shape, "float32")), np.zeros((6, 0), "float32")).returned
    assert out.shape == result
    assert not out.any()


def test_stock_cannot_schedule_them(emulator):
    with pytest.raises(RuntimeError, match="Divide by zero"):
        emulator.build(model(op.negative, ((6, 0), "float32")), STOCK)


def test_a_sum_of_one_term_gets_its_bias_once(cuda):
    shapes = (8, 1), (1, 40), (40,)
    mod = model(
        lambda x, w, bias: op.matmul(x, w) + bias, *((shape, "float32") for shape in shapes)
    )
    args = [np.ones(shape, "float32") for shape in shapes]
    assert (cuda.run(mod, *args).returned[0] == 2).all()
    assert (cuda.run(mod, *args, pipeline=STOCK).returned[0] == 3).all()
