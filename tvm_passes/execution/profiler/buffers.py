"""The pretended global memory of one launch: where each buffer is, and what a load finds in it."""

import dataclasses
import math
from collections.abc import Sequence

import numpy as np

from tvm_passes.execution.profiler.cards import NotProfiled
from tvm_passes.execution.profiler.threads import ONE, U, Values

_REGION = 40  # buffer i starts at (i + 1) << _REGION, plus its misalignment
_CACHED_BYTES = 64 * 1024


@dataclasses.dataclass(frozen=True)
class Buffer:
    """What a kernel's pointer leads to. Two pointers to the same memory are equal."""

    number: int
    size: float = math.inf
    """In bytes. It is infinite for a function's own workspace, whose size is not known."""
    integer_bytes: int = 0
    """The size of an element if it is an integer that may be an index, and otherwise 0."""
    misalignment: int = 0

    @property
    def address(self) -> int:
        return (self.number + 1 << _REGION) + self.misalignment

    @property
    def is_cached(self) -> bool:
        """Whether it is small enough to stay in each multiprocessor's L1 cache."""
        return self.size <= _CACHED_BYTES

    def words_at(self, addresses: Values) -> Values:
        """Integers are 0, 1, 2, ..., so that a gather reads distinct rows. All else is `ONE`."""
        if not self.integer_bytes:
            return np.full_like(addresses, ONE)
        element, byte = np.divmod(addresses - U(self.address), U(self.integer_bytes))
        return np.where(byte, U(0), element)


def owners(addresses: Values, buffers: Sequence[Buffer]) -> list[tuple[Buffer, Values]]:
    """Each buffer that `addresses` reach, with a mask of those that do. Mostly there is one."""
    numbers = (addresses >> U(_REGION)).astype(np.int64) - 1
    found = [(buffer, mask) for buffer in buffers if (mask := numbers == buffer.number).any()]
    if sum(int(mask.sum()) for _, mask in found) < len(addresses):
        raise NotProfiled("it reaches outside its buffers, as when an address depends on data")
    return found
