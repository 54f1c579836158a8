"""Remembers a result for each node, so that a subtree with several parents is visited once."""

import gc
from collections import defaultdict
from collections.abc import Callable, Hashable, Iterator
from contextlib import contextmanager
from typing import Any, TypeVar

Result = TypeVar("Result")


def memoised(compute: Callable[..., Result]) -> Callable[..., Result]:
    """`compute(node, *context)`, run only once for each node and context.

    `functools.cache` cannot do this, because `==` on two TVM nodes builds a third, and integer
    constants of different types compare equal. Here a node is known by its address.
    """
    tables: defaultdict[Hashable, dict[int, Result]] = defaultdict(dict)
    nodes = []  # kept alive, so that no new node can be given the address of an old one

    def lookup(node: Any, *context: Hashable) -> Result:
        table, address = tables[context], node.__chandle__()
        if address not in table:
            table[address] = compute(node, *context)
            nodes.append(node)
        return table[address]

    return lookup


@contextmanager
def collector_paused() -> Iterator[None]:
    """Put off Python's collection of reference cycles until the block ends.

    A pass fills its memos with many small objects, which all live until it is done. The collector
    would go through them again and again, for up to a quarter of a build's time.
    """
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()
