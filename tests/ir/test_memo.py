import gc

import pytest
from tvm.ir import Var, prim

from tvm_passes import ir
from tvm_passes.ir.memo import collector_paused, memoised


def test_a_node_is_computed_once_for_each_context():
    seen = []
    count = memoised(lambda node, context: seen.append(context) or len(seen))
    x = Var("x", "int32")
    square = prim.Mul(x, x)
    assert [count(square.a, "p"), count(square.b, "p"), count(x, "q")] == [1, 1, 2]


def test_nodes_that_compare_equal_or_have_died_are_told_apart():
    dtype = memoised(ir.dtype_of)
    for name in ("int32", "int64", "uint8") * 10:
        assert dtype(ir.const(1, name)) == name


def test_the_collector_is_left_as_it_was_found():
    with pytest.raises(KeyError), collector_paused():
        with collector_paused():
            pass
        assert not gc.isenabled()
        raise KeyError
    assert gc.isenabled()
