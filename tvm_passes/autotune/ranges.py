"""A schedule for each range of sizes: which serves each sample, and how the host picks one.

Say that samples of 1 and 16 tokens are fastest with schedule A, and one of 4,096 with B. The
function then has two versions, and the border is where both samples are equally far by ratio:

    if tokens <= 256:  A
    else:              B
"""

import functools
import itertools
import math
from collections.abc import Sequence

from tvm.ir import Var, prim

from tvm_passes import ir
from tvm_passes.analysis.declared import Range
from tvm_passes.autotune.shapes import Point
from tvm_passes.execution.timing import Time
from tvm_passes.ir import Expr

MOST_VERSIONS = 3
LEAST_NOISE = 0.02  # as a share of a time, however steady its measurements were


def is_clearly_faster(a: Time, b: Time) -> bool:
    return b.median - a.median > max(LEAST_NOISE * b.median, a.spread, b.spread)


def assign(times: Sequence[Sequence[Time]], weights: Sequence[float]) -> list[int]:
    """The number of the schedule that serves each sample, given each schedule's time at each.

    Schedule 0 is the default. No sample gets a slower one, and a further version is added only if
    it is faster somewhere by more than the noise.
    """
    samples = range(len(weights))

    def relative(schedule: int, sample: int) -> float:
        """As a share of the default's time, so that a short call counts as a long one does."""
        own, default = times[schedule][sample], times[0][sample]
        if is_clearly_faster(own, default):
            return own.median / default.median
        return 1 if own.median <= default.median else math.inf

    def cost(served: list[int]) -> float:
        return sum(weights[sample] * relative(served[sample], sample) for sample in samples)

    def best_within(group: tuple[int, ...]) -> list[int]:
        return [min(group, key=functools.partial(relative, sample=sample)) for sample in samples]

    chosen = [0 for _ in samples]
    for count in range(1, min(MOST_VERSIONS, len(times)) + 1):
        groups = itertools.combinations(range(len(times)), count)
        better = min(map(best_within, groups), key=cost)
        gains = (is_clearly_faster(times[better[s]][s], times[chosen[s]][s]) for s in samples)
        if cost(better) < cost(chosen) and any(gains):
            chosen = better
    return chosen


def tests(groups: Sequence[Sequence[Point]], sizes: Sequence[Var]) -> list[Expr]:
    """For each group of samples but the last: that a call is nearer to it than to a later group."""
    found = []
    for number, own in enumerate(groups[:-1]):
        later = list(itertools.chain(*groups[number + 1 :]))
        boxes = list(dict.fromkeys(_nearer(point, later) for point in own))
        boxes = [box for box in boxes if not any(_is_inside(box, other) for other in boxes)]
        found.append(functools.reduce(prim.Or, (_test(box, sizes) for box in boxes)))
    return found


def _nearer(point: Point, others: Sequence[Point]) -> tuple[Range, ...]:
    """The range of each size in which a call is nearer to `point` than to any of `others`.

    Between two samples, the size that differs by the largest ratio decides.
    """
    box = [Range() for _ in point]
    for other in others:
        pairs = [(min(a, b), max(a, b)) for a, b in zip(point, other, strict=True)]
        differing = [axis for axis, (low, high) in enumerate(pairs) if low < high]
        axis = max(differing, key=lambda k: pairs[k][1] / max(pairs[k][0], 1))
        low, high = pairs[axis]
        border = math.isqrt(low * high) if low > 0 else low
        box[axis] &= Range(highest=border) if point[axis] == low else Range(lowest=border + 1)
    return tuple(box)


def _is_inside(box: tuple[Range, ...], other: tuple[Range, ...]) -> bool:
    return box != other and all(a & b == a for a, b in zip(box, other, strict=True))


def _test(box: tuple[Range, ...], sizes: Sequence[Var]) -> Expr:
    ends = [end for one, size in zip(box, sizes, strict=True) for end in one.conditions(size)]
    return functools.reduce(prim.And, ends) if ends else ir.const(1, "bool")
