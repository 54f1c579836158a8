"""Puts a pass of ours beside one of Relax's, in each pipeline that is made in `pass_context()`."""

import functools
from collections.abc import Callable
from types import ModuleType
from typing import Any

import tvm
from tvm.ir.transform import Pass
from tvm.target import Target

from tvm_passes.options import active_options


def run_before(make: Callable[[], Pass], anchor: str, home: ModuleType | None = None) -> None:
    """Installs a hook that runs `make()` before the pass `anchor`.

    Relax's pipelines all look `anchor` up as they run, in `home` or else in `relax.transform`.
    """
    from tvm.relax import transform

    stock = getattr(home or transform, anchor)

    @functools.wraps(stock, updated=())
    def with_ours(*args: Any, **kwargs: Any) -> Pass:
        if active_options() is None:
            return stock(*args, **kwargs)
        return tvm.transform.Sequential([make(), stock(*args, **kwargs)], name=anchor)

    setattr(home or transform, anchor, with_ours)


def run_after_legalizing(make: Callable[[], Pass]) -> None:
    """Installs a hook that runs `make()` after each `LegalizeOps`."""
    from tvm.relax import transform

    stock = transform.LegalizeOps

    @functools.wraps(stock)
    def with_ours(*args: Any, **kwargs: Any) -> Pass:
        if active_options() is None:
            return stock(*args, **kwargs)
        return tvm.transform.Sequential([stock(*args, **kwargs), make()], name="LegalizeOps")

    transform.LegalizeOps = with_ours


def run_on_cuda_before(make: Callable[[], Pass], anchor: str) -> None:
    """Installs a hook that runs `make()` before `anchor`, only in Relax's default CUDA pipeline."""
    from tvm.relax.backend import cuda
    from tvm.relax.backend.cuda import pipeline

    stock = pipeline.legalize_passes

    def legalize_passes(target: Target) -> list[Pass]:
        passes = list(stock(target))
        if active_options() is not None:
            passes.insert([step.info.name for step in passes].index(anchor), make())
        return passes

    pipeline.legalize_passes = cuda.legalize_passes = legalize_passes
