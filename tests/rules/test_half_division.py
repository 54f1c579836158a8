import numpy as np
import pytest
from tvm import tirx
from tvm.ir import Var
from tvm.ir.prim import Broadcast, Cast, Div, Ramp
from tvm.script import tirx as T

from tests.fuzz import scalars
from tests.rules import exhaustive
from tests.rules import programs as p
from tests.rules.programs import CUDA, LLVM, TURING, j
from tests.semantics.programs import assert_same, elementwise
from tvm_passes import Options, intrinsics, ir
from tvm_passes.execution import sass
from tvm_passes.transform import ExpandHalfDivision

pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning")
DIVISIONS = [name for name in exhaustive.CHECKS if "division" in name]


def quotient(dtype):
    """A division by something that changes in the innermost loop."""
    lanes = ir.lanes_of(dtype)
    return Div(Var("a", dtype), Cast(dtype, j if lanes == 1 else Ramp(j, 1, lanes)))


@pytest.mark.parametrize("dtype", ["float16", "bfloat16", "float16x8"])
def test_it_fires(dtype):
    result, fired = p.rewritten(ExpandHalfDivision, quotient(dtype), CUDA)
    assert intrinsics.divide.made(result) and fired["half_division"]


@pytest.mark.parametrize(
    ("dtype", "target"),
    [
        ("float32", CUDA),
        ("int16", CUDA),
        ("bfloat16", TURING),
        ("float16", LLVM),
        ("float16", None),
    ],
)
def test_other_types_and_targets_stay(dtype, target):
    p.assert_stays(ExpandHalfDivision, quotient(dtype), target)


def test_lanes_share_a_reciprocal():
    a, b = Var("a", "float16x8"), Cast("float16", j)
    r = intrinsics.reciprocal(b, dtype="float32")
    expected = intrinsics.divide_shared(a, Broadcast(b, 8), Broadcast(r, 8))
    p.assert_becomes(ExpandHalfDivision, Div(a, Broadcast(b, 8)), expected, "half_division", CUDA)


@pytest.mark.parametrize("name", DIVISIONS)
def test_a_sample_of_all_pairs(cuda, name):
    assert not exhaustive.failures(exhaustive.build(name, cuda), exhaustive.patterns(60))


@pytest.mark.slow
@pytest.mark.parametrize("name", DIVISIONS)
def test_a_larger_sample(cuda, name):
    assert not exhaustive.failures(exhaustive.build(name, cuda), exhaustive.patterns(1500, seed=1))


@pytest.mark.slow
def test_the_check_fails_with_a_poor_reciprocal(emulator):
    program = exhaustive.build("fp16-division", emulator, errors=[2**15])
    assert exhaustive.failures(program, exhaustive.patterns(4))


@pytest.mark.parametrize(("dtype", "lanes"), [("float16", 1), ("float16", 8), ("bfloat16", 4)])
def test_quotients_are_numpys(cuda, dtype, lanes):
    a = p.every(dtype)
    b = np.random.default_rng(0).permutation(a)
    results = p.run(
        cuda, lambda a, b: [a / b, a / (a / (a / b))], a, b, lanes=lanes, fires=["half_division"]
    )
    p.assert_same(results[0], a / b, a, b)
    p.assert_same(results[1], a / (a / (a / b)), a, b)


@T.prim_func(s_tir=True)
def rows(a: T.handle, S: T.Buffer((4,), "float16")):
    T.func_attr({"tirx.noalias": True})
    n = T.int32()
    A = T.match_buffer(a, (4, n, 8), "float16")
    for t in T.thread_binding(4, "threadIdx.x"):
        for k in range(n):
            for v in T.vectorized(8):
                A[t, k, v] = A[t, k, v] / (S[t] + T.float16(1))


def test_iterations_share_a_reciprocal(cuda):
    func, fired = p.apply(ExpandHalfDivision, rows, CUDA)
    _, reciprocal, loop = func.body.body.seq
    assert intrinsics.hoisted_reciprocal.made(reciprocal.value) and type(loop) is tirx.For
    assert fired == {"shared_reciprocal": 1}
    program = cuda.build(rows)
    assert sass.kernels(program.source)["rows_kernel"].opcodes.count("MUFU.RCP") == 1
    a = p.every("float16")[::7][:9344].reshape(4, -1, 8)
    s = np.array([-1, 2, np.inf, 0.3], "float16")
    p.assert_same(program(a, s).args[0].ravel(), (a / (s + 1)[:, None, None]).ravel())


def loop_over(body, *, noalias=True, kind=tirx.ForKind.SERIAL):
    A, S = tirx.decl_buffer((8,), "float16", "A"), tirx.decl_buffer((8,), "float16", "S")
    k, at = Var("k", "int32"), Var("at", "int32")
    thread = tirx.IterVar(None, Var("t", "int32"), 1, "threadIdx.x")
    binding = thread if kind == tirx.ForKind.THREAD_BINDING else None

    def divide(divisor):
        return tirx.BufferStore(A, Div(A[k], divisor), [k])

    loop = tirx.For(k, 0, 8, kind, ir.seq(body(divide, A, S, k, at)), binding)
    return tirx.PrimFunc([A, S, at], loop).with_attr("tirx.noalias", noalias)


BARRIER = tirx.Evaluate(tirx.call_intrin("int32", "tirx.tvm_storage_sync", "shared"))


@pytest.mark.parametrize(
    ("func", "shares"),
    [
        (loop_over(lambda divide, A, S, k, at: [divide(S[0])]), True),
        (loop_over(lambda divide, A, S, k, at: [divide(S[k])]), False),
        (loop_over(lambda divide, A, S, k, at: [divide(A[0])]), False),
        (loop_over(lambda divide, A, S, k, at: [divide(S[0])], noalias=False), False),
        (loop_over(lambda divide, A, S, k, at: [divide(S[0]), BARRIER]), False),
        (
            loop_over(lambda divide, A, S, k, at: [tirx.IfThenElse(at < k, divide(S[at]), None)]),
            False,
        ),
        (
            loop_over(lambda divide, A, S, k, at: [divide(S[0])], kind=tirx.ForKind.THREAD_BINDING),
            False,
        ),
    ],
    ids=["fixed", "varies", "stored", "may alias", "barrier", "guarded", "threads"],
)
def test_only_a_divisor_that_can_move_is_shared(func, shares):
    fired = p.apply(ExpandHalfDivision, func, CUDA).fired
    assert list(fired) == ["shared_reciprocal" if shares else "half_division"]


def test_a_divisor_that_the_loop_overwrites(cuda):
    @T.prim_func(s_tir=True)
    def main(A: T.Buffer((4,), "float16")):
        T.func_attr({"tirx.noalias": True})
        for _ in T.thread_binding(1, "threadIdx.x"):
            for k in range(4):
                A[k] = A[k] / A[1]

    assert cuda.run(main, np.array([8, 4, 6, 2], "float16")).args[0].tolist() == [2, 1, 6, 2]


def test_virtual_threads_keep_their_own_divisors(cuda):
    @T.prim_func(s_tir=True)
    def main(A: T.Buffer((2, 4), "float16"), S: T.Buffer((2,), "float16")):
        T.func_attr({"tirx.noalias": True})
        for _ in T.thread_binding(1, "threadIdx.x"):
            for t in T.thread_binding(2, "vthread.x"):
                for k in T.unroll(4):
                    A[t, k] = A[t, k] / S[t]

    a, s = np.ones((2, 4), "float16"), np.array([2, 4], "float16")
    assert cuda.run(main, a, s).args[0].tolist() == [[0.5] * 4, [0.25] * 4]


@pytest.mark.parametrize(
    ("dtype", "lanes"),
    [pytest.param("float16", 1, marks=pytest.mark.slow), ("float16", 8), ("bfloat16", 2)],
)
def test_a_fast_math_sigmoid_is_shorter_with_the_same_bits(cuda, dtype, lanes):
    x = np.arange(2**16, dtype="uint16").view(scalars.numpy_type(dtype))
    func = elementwise(cuda, [x], [x], lambda x: [x * tirx.sigmoid(x)], lanes)
    choices = [Options(expand_half_division=on, exact_math=False) for on in (True, False)]
    programs = [cuda.build(func, options=options) for options in choices]
    ours, plain = (len(sass.kernels(each.source)["main_kernel"].opcodes) for each in programs)
    assert ours < plain
    assert_same(*([each(x, x).args[1]] for each in programs))


@pytest.mark.parametrize(("dtype", "scale"), [("float16", 1), ("bfloat16", 0.25)])
def test_a_reciprocal_within_one_ulp_is_enough_for_a_sigmoid(dtype, scale):
    every = np.arange(2**15, dtype="uint16").view(scalars.numpy_type(dtype))
    b = every[np.isfinite(every) & (every >= 1)].astype("float32")
    wanted = [scalars.rounded(1 / float(x), dtype) for x in b]
    nearest, is_exact = 1 / (b * np.float32(scale)), np.frexp(b)[0] == 0.5
    for towards in (0, np.inf):
        r = np.where(is_exact, nearest, np.nextafter(nearest, np.float32(towards)))
        assert (r * np.float32(scale)).astype(every.dtype).astype("float64").tolist() == wanted
