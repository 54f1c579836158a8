"""The command `tvm-passes`."""

import os
import sys
import warnings
from collections.abc import Sequence
from importlib import metadata
from typing import Annotated, Any

import typer

from tvm_passes.cli import bench, check, demo, export, opt, report, tune
from tvm_passes.cli.common import err, out
from tvm_passes.measure import toolchain
from tvm_passes.measure.errors import cause

app = typer.Typer(
    add_completion=False,
    no_args_is_help=True,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
    context_settings={"help_option_names": ["-h", "--help"]},
)
_COMMANDS = demo.demo, report.report, opt.opt, check.check, bench.bench, export.export
for _command in (*_COMMANDS, tune.tune, tune.serve):
    app.command()(_command)


def _show_versions(asked: bool) -> None:
    if not asked:
        return
    import tvm
    import tvm_ffi

    try:
        nvrtc = toolchain.nvrtc_version()
    except toolchain.ToolMissing as error:
        nvrtc = f"none: {error}"
    gpu = toolchain.gpu()
    out.print(f"tvm-passes {metadata.version('tvm-passes')}")
    out.print(f"TVM        {tvm.__version__}")
    out.print(f"tvm-ffi    {tvm_ffi.__version__}")
    out.print(f"NVRTC      {nvrtc}")
    out.print(f"GPU        {f'{gpu.name} ({gpu.arch})' if gpu else 'none'}")
    raise typer.Exit


@app.callback()
def _options(
    version: Annotated[
        bool,
        typer.Option(
            "--version",
            callback=_show_versions,
            is_eager=True,
            help="Show the versions of TVM, its ffi and NVRTC, and the GPU.",
        ),
    ] = False,
) -> None:
    """Faster dynamic-shape CUDA kernels from TVM: see what changes, and that it is safe."""


def _show_warning(message: Warning | str, *_: Any, **__: Any) -> None:
    err.print(f"warning: {message}", soft_wrap=True)


def main(arguments: Sequence[str] | None = None) -> None:
    """Run a command and exit: with 1 if results differ, and with 2 if it could not do its work."""
    try:
        with warnings.catch_warnings():
            warnings.showwarning = _show_warning
            app(arguments, prog_name="tvm-passes")
    except Exception as error:
        if os.environ.get("TVM_PASSES_TRACEBACK"):
            raise
        if isinstance(error, OSError) and error.filename:
            message = f"{error.filename}: {error.strerror}"
        elif type(error) in (ValueError, toolchain.ToolMissing):
            message = str(error)
        else:
            message = cause(error)
        err.print(f"tvm-passes: {message}", soft_wrap=True)
        sys.exit(2)
