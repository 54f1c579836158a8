"""Puts our definition of a Relax operator in the place of TVM's legaliser."""

from collections.abc import Callable
from typing import Any

import tvm


def override(name: str, definition: Callable[..., Any], is_on: Callable[[], bool]) -> None:
    """From now on, while `is_on()`, `definition(builder, call, stock)` legalises the operator.

    It is registered at TVM's own level, so that a user's at a higher one still wins.
    """
    op = tvm.ir.Op.get(name)
    if (stock := op.get_attr("FLegalize")) is None:
        return

    def legalise(builder: Any, call: Any) -> Any:
        return definition(builder, call, stock) if is_on() else stock(builder, call)

    op.reset_attr("FLegalize")
    tvm.ir.register_op_attr(name, "FLegalize", legalise)
