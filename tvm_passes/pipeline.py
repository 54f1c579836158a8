"""Where each pass goes in TVM's build, and the two ways to switch the passes on."""

import functools
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from tvm.ir.transform import PassContext
from tvm.tirx.compilation_pipeline import PIPELINE_MAP, register_tir_pipeline

from tvm_passes import index_passes, shield, transform
from tvm_passes.core.passes import check_limits
from tvm_passes.options import Options, activated, active_options
from tvm_passes.splice import Pipeline, Step, spliced_pipeline
from tvm_passes.tracing import note_host_code

NAME = "tvm_passes"

STEPS: list[Step] = [
    Step(check_limits, "before", "s_tir.CanonicalizeLoop"),
    Step(index_passes.fold_div_mod_early, "after", "tirx.FlattenBuffer"),
    *transform.STEPS,
    Step(index_passes.SkipEmptyLaunches, "before", "tirx.SplitHostDevice"),
    Step(index_passes.NarrowIndices, "before", "tirx.SplitHostDevice"),
    Step(index_passes.ExpandIndexDivision, "before", "tirx.SplitHostDevice"),
    Step(index_passes.fold_div_mod_late, "before", "tirx.SplitHostDevice"),
    Step(note_host_code, "after", "tirx.SplitHostDevice"),
    Step(index_passes.except_narrowed, "instead", "tirx.StmtSimplify", "device"),
    *shield.STEPS,
]


def pipeline() -> Pipeline:
    """The factory that TVM calls for each build with the pipeline `NAME`."""
    return spliced_pipeline(STEPS)


def register() -> None:
    register_tir_pipeline(NAME, pipeline)


@functools.cache
def _intercept_default_pipeline() -> None:
    """Send default builds through our pipeline while, and only while, a context is active."""
    stock = PIPELINE_MAP["s_tir"]
    PIPELINE_MAP["s_tir"] = lambda: stock() if active_options() is None else pipeline()


@contextmanager
def pass_context(
    *args: Any, options: Options | None = None, **kwargs: Any
) -> Iterator[PassContext]:
    """Enter a `PassContext` in which every build on this thread goes through the passes.

    Arguments other than `options` are `PassContext`'s own. Without `options`, those of an
    enclosing `pass_context()` apply, or else the defaults.
    """
    if options is not None and not isinstance(options, Options):
        raise TypeError(f"options must be a tvm_passes.Options, not {type(options).__name__}")
    _intercept_default_pipeline()
    with (
        activated(options or active_options() or Options()),
        PassContext(*args, **kwargs) as entered,
    ):
        yield entered
