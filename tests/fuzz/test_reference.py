"""The evaluator and the type checker are trusted, so they are checked against NumPy and by hand."""

import operator
import random

import numpy as np
import pytest
import tvm_ffi
from tvm import tirx

from tests.fuzz import scalars
from tests.fuzz.evaluator import Evaluator, Undefined
from tests.fuzz.generator import generate, random_value
from tests.fuzz.typecheck import type_errors

COMMON = {"Add": operator.add, "Sub": operator.sub, "Mul": operator.mul}
INTEGER = {"FloorDiv": operator.floordiv, "FloorMod": operator.mod, "Mod": np.fmod}


def samples(dtype, seed):
    rng = random.Random(seed)
    return np.array([random_value(rng, dtype) for _ in range(400)], scalars.numpy_type(dtype))


@pytest.mark.parametrize("dtype", scalars.INTEGERS + scalars.FLOATS)
def test_arithmetic_is_numpys(dtype):
    a, b = samples(dtype, 0), samples(dtype, 1)
    is_float = dtype in scalars.FLOATS
    more = {"Div": operator.truediv} if is_float else INTEGER | scalars.SHIFTS
    for name, function in (COMMON | more).items():
        with np.errstate(all="ignore"):
            expected = function(a, b).tolist()
        for x, y, want in zip(a.tolist(), b.tolist(), expected, strict=True):
            got = (
                scalars.FLOAT_OPERATIONS[name](x, y, dtype)
                if is_float
                else scalars.on_data(name, x, y, dtype)
            )
            assert scalars.same(got, want), (name, x, y)


@pytest.mark.parametrize("source", scalars.DTYPES)
def test_casts_are_numpys_where_it_defines_them(source):
    values = samples(source, 2)
    for dtype in scalars.DTYPES:
        if source in scalars.FLOATS and dtype in scalars.INTEGERS:
            continue
        with np.errstate(all="ignore"):
            expected = values.astype(scalars.numpy_type(dtype)).tolist()
        for x, want in zip(values.tolist(), expected, strict=True):
            got = scalars.cast(x, dtype)
            assert scalars.same(got, want) or (got is None and dtype == "bfloat16"), (dtype, x)


def test_what_the_target_decides_is_unspecified():
    add, multiply, larger = (scalars.FLOAT_OPERATIONS[name] for name in ("Add", "Mul", "Max"))
    x = 1 + 2.0**-12
    assert add(multiply(x, x, "float32"), -1.0, "float32") is scalars.UNSPECIFIED
    assert add(multiply(3.0, 5.0, "float32"), -1.0, "float32") == 14
    assert larger(0.0, -0.0, "float32") is scalars.UNSPECIFIED
    assert scalars.same(larger(float("nan"), 1.0, "float32"), float("nan"))


def test_an_index_has_no_value_where_data_wraps():
    data, i = tirx.decl_buffer((2,), "int32"), tirx.Var("i", "int32")

    def cells(value, at=i):
        loop = tirx.For(i, 0, 2, tirx.ForKind.SERIAL, tirx.BufferStore(data, value, [at]))
        return Evaluator(tirx.PrimFunc([data], loop))([np.array([0, 1], "int32")])[0]

    assert cells(data[i] + (2**31 - 1)) == [2**31 - 1, -(2**31)]
    assert cells(i + (2**31 - 1)) == [2**31 - 1, scalars.UNSPECIFIED]
    assert cells(6 // data[i]) == [0, 6]
    assert cells(6 // i) == [scalars.UNSPECIFIED, 6]
    with pytest.raises(Undefined):
        cells(i, at=i + 1)


def test_the_type_checker_sees_a_node_rebuilt_with_its_old_type():
    x, narrow = tirx.Var("x", "int64"), tirx.Var("narrow", "int32")
    assert not type_errors(x + x * x)
    assert type_errors(tvm_ffi.structural_map(x + x * x, (tirx.Mul, lambda _: narrow)))


def test_programs_are_well_typed_and_use_every_type():
    funcs = [generate(seed, threads=seed % 2).func for seed in range(80)]
    assert not any(type_errors(func.body) for func in funcs)
    used = {str(func.params[k].ty.dtype.dtype) for func in funcs for k in range(2)}
    assert used == set(scalars.DTYPES)
