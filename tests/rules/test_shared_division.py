"""Float32 quotients that share a divisor must be IEEE's, whichever way their guard goes."""

import numpy as np
import pytest

import tvm_passes
from tests.rules import programs as p
from tests.semantics.programs import script
from tvm_passes import Options
from tvm_passes.analysis.reciprocal import nearly_halfway
from tvm_passes.execution import sass

pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning")
PARAMETERS = 'A: T.Buffer(({0}, 4), "float32"), B: T.Buffer(({0},), "float32")'
ROWS = """
for i in T.thread_binding({}, "blockIdx.x"):
    for k in T.unroll(4):
        {}
"""


def divided(device, a, b, statement="O[i, k] = A[i, k] / B[i]", **options):
    """The result, whether the loop was given the short quotient, and the program."""
    parameters = f'{PARAMETERS}, O: T.Buffer(({{0}}, 4), "float32")'.format(len(b))
    func = script(device, parameters, ROWS.format(len(b), statement), {"tirx.noalias": True})
    with tvm_passes.trace() as trace:
        program = device.build(func, options=Options(**options))
    fired = "shared_divisor" in trace.rules.get("main", ())
    return program(a, b, np.ones_like(a)).args[2], fired, program


def check(device, a, b):
    result, fired, _ = divided(device, a, b)
    assert fired
    p.assert_same(result.ravel(), (a / b[:, None]).ravel(), a.ravel(), np.repeat(b, 4))


def test_each_edge_over_each_edge_beside_ordinary_lanes(cuda):
    values = p.floats("float32", sample=60)
    edge, b = np.repeat(values, len(values)), np.tile(values, len(values))
    a = np.repeat(b[:, None], 4, axis=1) * np.float32(1.3)
    a[np.arange(len(a)), np.arange(len(a)) % 4] = edge
    check(cuda, a, b)


def test_quotients_that_are_nearly_halfway_at_every_scale(cuda):
    rng = np.random.default_rng(0)
    divisors = [*range(2**24 - 9, 2**24, 2), *(rng.integers(2**23, 2**24, 3000) | 1).tolist()]
    pairs = np.array([(a, b) for b in divisors for a in nearly_halfway(b)], "float64")
    pairs = np.tile(pairs, (4, 1))
    pairs = np.ldexp(pairs * rng.choice([-1, 1], pairs.shape), rng.integers(-160, 104, pairs.shape))
    a, b = pairs.astype("float32").T
    check(cuda, a[:, None] * np.float32([1, -1, 2, 0.5]), b.copy())


A, B = np.float32([[1, 2, 3, 4], [5, 6, 7, 8]]), np.float32([3, 7])


@pytest.mark.parametrize(
    ("statement", "wanted"),
    [
        ("O[i, k] = B[i] / A[i, k]", B[:, None] / A),
        ("O[i, k] = O[i, 0] / B[i]", np.float32(1) / B[:, None] / B[:, None] ** [0, 1, 1, 1]),
        ("O[i, k] = A[i, k] / O[i, 0]", A / A[:, :1] ** [0, 1, 1, 1]),
        (
            "O[i, k] = T.if_then_else(k < 3, A[i, k + 1] / B[i], 0)",
            A[:, [1, 2, 3, 3]] / B[:, None] * [1, 1, 1, 0],
        ),
    ],
    ids=["a divisor for each turn", "a changed dividend", "a changed divisor", "a guarded load"],
)
def test_these_divisions_stay_in_their_loop(cuda, statement, wanted):
    result, fired, _ = divided(cuda, A, B, statement)
    assert not fired
    np.testing.assert_allclose(result, wanted, rtol=1e-6)


def test_the_quotients_share_a_reciprocal_and_a_branch(emulator):
    (kernel,) = sass.kernels(divided(emulator, A, B)[2].source).values()
    usual = kernel.opcodes[: kernel.opcodes.index("EXIT")]
    assert (usual.count("MUFU.RCP"), usual.count("BRA"), usual.count("FCHK")) == (1, 1, 0)


def test_fast_math_keeps_its_own_division(emulator):
    assert not divided(emulator, A, B, exact_math=False)[1]
