"""How deep and how large a function the passes take on."""

import sys
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from tvm import tirx

from tvm_passes import ir

MOST_DEPTH = 250  # statements and expressions, nested
MOST_NODES = 200_000  # counting a shared expression at each use, as TVM's passes do
_FRAMES = 20 * MOST_DEPTH


def excess(func: tirx.PrimFunc) -> str | None:
    """The limit that a function exceeds, in words, or None."""
    # Depth, size, and the node itself, to keep it alive.
    measured: dict[int, tuple[int, int, Any]] = {}
    stack: list[tuple[Any, list[Any] | None]] = [(func.body, None)]
    while stack:
        node, parts = stack.pop()
        if parts is not None:
            inner = [measured[part.__chandle__()] for part in parts]
            depth = 1 + max((m[0] for m in inner), default=0)
            size = 1 + sum(m[1] for m in inner)
            if depth > MOST_DEPTH:
                return f"is nested more than {MOST_DEPTH} deep"
            if size > MOST_NODES:
                return f"has more than {MOST_NODES:,} nodes"
            measured[node.__chandle__()] = depth, size, node
        elif node.__chandle__() not in measured:
            groups = ir.parts(node) if isinstance(node, tirx.Stmt) else (ir.children(node),)
            parts = [part for group in groups for part in group]
            stack.append((node, parts))
            stack += [(part, None) for part in parts]
    return None


_lock = threading.Lock()
_saved_limits: list[int] = []


@contextmanager
def room_to_recurse() -> Iterator[None]:
    """Raise Python's recursion limit for as long as any thread is inside."""
    with _lock:
        _saved_limits.append(sys.getrecursionlimit())
        sys.setrecursionlimit(_saved_limits[0] + _FRAMES)
    try:
        yield
    finally:
        with _lock:
            sys.setrecursionlimit(_saved_limits.pop())
