"""Seeds on which a long run once failed. A change to the generator gives them other programs."""

from collections import Counter

import pytest

from tests.fuzz.campaign import only
from tests.fuzz.checks import CudaBuild, LlvmBuild, PassAlone
from tests.fuzz.generator import generate

CASES = {
    "an index cast to bfloat16 in a condition": (LlvmBuild(level=0), 379, False),
    "a bound vector comparison that TVM can decide": (LlvmBuild(level=3), 5993, False),
    "a quotient compared with the largest int64": (LlvmBuild(level=3), 9073, False),
    "a square, through ExpandPow alone": (PassAlone("ExpandPow"), 4553, False),
    "an index compared with its own remainder": (LlvmBuild(level=3), 16505, False),
    "an unused zero divisor in a shifted loop's extent": (LlvmBuild(level=3), 16708, False),
    "a choice between constants, in a product": (PassAlone("SelectToMinMax"), 13937, False),
    "a saturated constant in a loop's extent": (LlvmBuild(level=0), 1321, False),
    "a binding of the lane's own number": (CudaBuild(), 1901, True),
    "a division in a branch where its divisor is 0": (LlvmBuild(level=3), 6154, False),
    "a decided choice, in a product": (PassAlone("SimplifyControlFlow"), 13937, False),
    "a vector store that TVM narrowed": (CudaBuild(), 510, True),
    "a signed division by multiplier in a condition": (CudaBuild(), 6510, True),
    "a dividend that one block makes negative": (
        CudaBuild(options=only("expand_index_division")),
        5203,
        True,
    ),
    "a negated vector": (CudaBuild(options=only("schedule_kernels")), 5506, True),
}


@pytest.mark.parametrize("case", CASES)
def test_passes_now(case):
    check, seed, threads = CASES[case]
    counts = Counter()
    assert [failure.summary for failure in check([generate(seed, threads=threads)], counts)] == []
    assert counts
