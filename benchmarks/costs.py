"""What the passes cost, beside stock: build time, peak memory, library size, spills and occupancy.

Needs no GPU. Each build runs in a fresh process, and its time is CPU time with NVRTC included. A
model is built whole, Relax's passes too.
"""

import resource
import tempfile
import time
from pathlib import Path
from typing import Annotated, Any

import tvm
import typer
from tvm.runtime import Executable

from benchmarks import workloads
from benchmarks.command import Names, run
from tvm_passes.cli import common
from tvm_passes.compat.cubin_export import export_with_cubins
from tvm_passes.execution import emulator, inputs, sass, tensors, toolchain
from tvm_passes.execution.build import OURS, STOCK, build, cuda_source, source_only
from tvm_passes.execution.devices import Device
from tvm_passes.execution.profiler import card_for
from tvm_passes.execution.profiler.occupancy import resident_warps
from tvm_passes.execution.worker import Worker

ARCH = "sm_90"


def _build(name: str, pipeline: str, inspect: bool) -> dict[str, Any]:
    target = toolchain.cuda_target(ARCH)

    def compiled(mod: tvm.IRModule) -> tuple[Executable, bytes]:
        with source_only():
            executable = build(mod, target, pipeline)
        return executable, toolchain.compile_cubin(cuda_source(executable), ARCH)

    workload, start = workloads.whole(name, target), time.process_time()
    executable, cubin = compiled(workload.mod)
    found: dict[str, Any] = {
        "seconds": time.process_time() - start,
        "peak_bytes": resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024,
    }
    if not inspect:
        return found
    with tempfile.TemporaryDirectory() as folder:
        library = Path(folder, "library.so")
        export_with_cubins(executable, library, lambda _: cubin)
        found["library_bytes"] = library.stat().st_size
    if workload.is_graph:  # its kernels can be called one by one only in a build of their own
        workload = workloads.load(name, target)
        executable, cubin = compiled(workload.mod)
    program, code = Device("emulator").adopt(executable), sass.disassemble(cubin)
    host, found["functions"] = program.load(kernels=False), {}
    for function, func in workload.functions.items():
        args = inputs.placeholders(func, workload.sizes(function, "large"))
        with emulator.recording() as launches:
            host[function](*(tensors.hollow(arg, program.device.handle) for arg in args))
        if kernels := {
            launch.kernel: (code[launch.kernel], launch) for launch in launches
        }.values():
            found["functions"][function] = {
                "instructions": sum(kernel.instructions for kernel, _ in kernels),
                "registers": max(kernel.registers for kernel, _ in kernels),
                "stack_bytes": max(kernel.stack_bytes for kernel, _ in kernels),
                "warps": [
                    resident_warps(kernel, launch, card_for(ARCH)) for kernel, launch in kernels
                ],
            }
    return found


def measure(name: str, runs: int) -> dict[str, Any]:
    """The least time and memory of `runs` builds of each kind, which take turns."""
    best: dict[str, dict[str, Any]] = {}
    for turn in range(runs):
        for label, pipeline in (("stock", STOCK), ("ours", OURS)):
            worker = Worker(emulator.install)
            found = worker.call(_build, name, pipeline, turn == 0)
            worker.close()
            first = best.setdefault(label, found)
            first.update({key: min(first[key], found[key]) for key in ("seconds", "peak_bytes")})
    return best


def regressions(stock: dict[str, Any], ours: dict[str, Any]) -> list[str]:
    """The functions with a kernel that holds fewer warps, or more on its stack, than stock's."""
    found = []
    for name, after in ours["functions"].items():
        before = stock["functions"][name]
        fewer = any(a < b for a, b in zip(after["warps"], before["warps"], strict=False))
        if fewer or after["stack_bytes"] > before["stack_bytes"]:
            keys = ("registers", "stack_bytes", "warps")
            found.append(f"{name}: " + ", ".join(f"{k} {before[k]} -> {after[k]}" for k in keys))
    return found


def main(
    names: Names = None,
    runs: Annotated[int, typer.Option(min=1, help="Builds of each kind; the best counts.")] = 2,
    json: common.Json = False,
) -> None:
    results = {name: measure(name, runs) for name in workloads.named(names)}
    if json:
        common.emit_json(results)
        return
    units = {"seconds": 1, "peak_bytes": 2**20, "library_bytes": 2**10}
    table = common.table("stock -> ours", "build (CPU s)", "peak memory (MiB)", "library (KiB)")
    for name, builds in results.items():
        pairs = [(builds["stock"][k] / unit, builds["ours"][k] / unit) for k, unit in units.items()]
        table.add_row(Path(name).name, *(f"{a:,.1f} -> {b:,.1f} ({b / a:.2f}x)" for a, b in pairs))
    common.out.print(table)
    worse = [f"{Path(n).name}: {line}" for n, b in results.items() for line in regressions(**b)]
    common.out.print(f"\nFunctions that spill more or lose occupancy on {ARCH}: {len(worse)}")
    for line in worse:
        common.out.print(f"  {line}")


if __name__ == "__main__":
    run(main, __doc__)
