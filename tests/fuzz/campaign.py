"""Runs a range of seeds through every check."""

import dataclasses
import random
from collections import Counter

import tvm_passes
from tests.fuzz.checks import CudaBuild, LlvmBuild, PassAlone
from tests.fuzz.generator import generate
from tests.fuzz.shrink import shrink

BATCH = 20  # programs in one module
# The evaluator's meaning of a program depends on these, so they are always on.
_DEFINING = ("protect_data", "normalize_casts", "expand_pow", "skip_empty_launches")
_SWITCHES = [f.name for f in dataclasses.fields(tvm_passes.Options) if f.default is True]


def only(chosen):
    """Options that leave one pass on, besides those that define values."""
    return tvm_passes.Options(**{name: name in (chosen, *_DEFINING) for name in _SWITCHES})


def run_batch(number, counts, cuda_every=10):
    """Check the programs of one batch, and return the failures.

    Each goes through every pass alone and through a build for llvm. The programs of some batches
    are also built for CUDA, with every pass or with one, as the passes for CUDA need a whole build.
    """
    seeds = range(number * BATCH, (number + 1) * BATCH)
    programs = [generate(seed) for seed in seeds]
    checks = [*map(PassAlone, tvm_passes.transform.__all__), LlvmBuild(level=number % 2 * 3)]
    failures = [failure for check in checks for failure in check(programs, counts)]
    if cuda_every and number % cuda_every == 0:
        is_alone = number // cuda_every % 3 == 2
        options = only(random.Random(number).choice(_SWITCHES)) if is_alone else None
        check = CudaBuild(options=options)
        failures += check([generate(seed, threads=True) for seed in seeds], counts)
    counts["programs"] += len(programs)
    return failures


def shrunk(failure, most_attempts=150):
    return failure.recurs(shrink(failure.program, failure.recurs, most_attempts)) or failure


def run(first, programs, cuda_every=10):
    """Yield each batch's failures, with the running counts. Seeds are rounded to whole batches."""
    counts = Counter()
    for number in range(first // BATCH, -(-(first + programs) // BATCH)):
        yield run_batch(number, counts, cuda_every), counts
