"""Remembers a result for each node, so that a subtree with several parents is visited once."""

from collections import defaultdict
from collections.abc import Callable, Hashable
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
