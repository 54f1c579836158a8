"""Lets a user see what the passes did in a build."""

from collections.abc import Iterator
from contextlib import contextmanager

from tvm_passes.core import record


class Trace(record.Record):
    """`passes` maps a function's name to the passes that changed it, `rules` to rule counts."""


@contextmanager
def trace() -> Iterator[Trace]:
    """Record the builds and passes that run inside, on this thread."""
    result = Trace()
    with record.listening(result):
        yield result
