"""Build a module as stock TVM or through the passes, whatever context the caller is in."""

import os
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext

import tvm
from tvm import tirx
from tvm.runtime import Executable
from tvm.target import Target

from tvm_passes.options import Options, activated
from tvm_passes.pipeline import NAME

STOCK = "default"
OURS = NAME
Buildable = tvm.IRModule | tirx.PrimFunc


@contextmanager
def source_only() -> Iterator[None]:
    """CUDA builds inside keep their source and skip NVRTC, as they do where there is no GPU."""
    switch = "TVM_COMPILE_FORCE_FALLBACK"
    before = os.environ.get(switch)
    os.environ[switch] = "1"
    try:
        yield
    finally:
        if before is None:
            del os.environ[switch]
        else:
            os.environ[switch] = before


def build(
    mod: Buildable, target: Target | str, pipeline: str = OURS, options: Options | None = None
) -> Executable:
    """`tvm.compile` in the current PassContext. A lone PrimFunc is named "main" if unnamed.

    `STOCK` is stock even inside `pass_context()`. `options` replace the context's.
    """
    if isinstance(mod, tirx.PrimFunc):
        name = str(mod.attrs.get("global_symbol", "main"))
        mod = tvm.IRModule({name: mod.with_attr("global_symbol", name)})
    chosen = None if pipeline == STOCK else options
    with activated(chosen) if pipeline == STOCK or options else nullcontext(), Target(target):
        return tvm.compile(mod, Target(target), tir_pipeline=pipeline)


def cuda_source(executable: Executable) -> str:
    """The source of a build's kernels, or "" if it has none."""
    modules = executable.mod._collect_from_import_tree(lambda module: module.kind == "cuda")
    return "\n".join(module.inspect_source("cuda") for module in modules)
