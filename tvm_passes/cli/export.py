"""tvm-passes export"""

from pathlib import Path
from typing import Annotated

import typer
from tvm.target import Target

from tvm_passes.cli import common
from tvm_passes.compat.cubin_export import export_with_cubins
from tvm_passes.execution import files, modules, toolchain
from tvm_passes.execution.build import OURS, build, source_only
from tvm_passes.execution.errors import explained


def export(
    file: common.File,
    output: Annotated[Path, typer.Option("--output", "-o", metavar="LIB.so", help="The library.")],
    config: common.Config = None,
    arch: common.Arch = None,
    device: common.DeviceName = None,
    bound: common.Bounds = None,
) -> None:
    """Build a shared library with compiled kernels. Needs no GPU.

    It loads in TVM's runtime alone, from C++ too, on a GPU of the architecture --arch.
    """
    options = common.load_options(config)
    if output.suffix != ".so":
        raise ValueError(f"{output}: TVM loads a library only if its name ends in .so")
    common.check_output(output, file, config)
    target = Target("llvm") if device == common.Devices.llvm else toolchain.cuda_target(arch)
    mod = common.load(file, bound)
    with explained(str(file)), source_only():
        if not modules.is_model(mod):
            mod = modules.tir_functions(mod, target)
        executable = build(mod, target, OURS, options)
    arch = str(target.attrs.get("arch", "llvm"))
    with files.replacing(output) as partial:
        export_with_cubins(executable, partial, lambda code: toolchain.compile_cubin(code, arch))
    common.err.print(f"Wrote {output} for {arch}.")
