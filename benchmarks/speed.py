"""Time each kernel on a GPU: stock, force32, constant shapes, ours, PyTorch and a plain copy.

Outputs are compared first. The builds take turns, and each figure is a median with its spread.
"""

import dataclasses
import importlib.util
import json
import time
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Annotated, Any

import numpy as np
import tvm
import typer

from benchmarks import plot, variants, workloads
from benchmarks.command import Names, run
from benchmarks.workloads import Workload
from tvm_passes.cli import common
from tvm_passes.cli.bench import Rounds
from tvm_passes.measure import compare, files, inputs, tensors, timing, toolchain
from tvm_passes.measure.devices import OURS, STOCK, Device, Program

SCALES = ("small", "large")
BUILDS = ("stock", "force32", "constant", "ours")
_SAMPLE_SECONDS = 0.005


def _builds(
    device: Device, workload: Workload, scales: Sequence[str]
) -> Iterator[tuple[str, dict[str, Program]]]:
    def stock(change: Callable[[str, Any], Any]) -> Program:
        changed = {name: change(name, func) for name, func in workload.functions.items()}
        return device.build(tvm.IRModule(changed), STOCK, sanitize=False)

    programs = {
        "stock": stock(lambda _, func: func),
        "force32": stock(lambda _, func: variants.force32(func, device.target)),
        "ours": device.build(workload.mod, OURS, sanitize=False),
    }
    for scale in scales:
        fixed = stock(lambda name, func, s=scale: variants.constant(func, workload.sizes(name, s)))
        yield scale, programs | {"constant": fixed}


def _wall_sampler(call: Callable[[], Any], sync: Callable[[], Any]) -> timing.Sampler:
    def sample(number: int) -> float:
        sync()
        start = time.perf_counter()
        for _ in range(number):
            call()
        sync()
        return (time.perf_counter() - start) / number

    sample(1)
    number = int(np.clip(_SAMPLE_SECONDS / sample(1), 1, 1000))
    return lambda: sample(number)


def _copy(size: int, device: Device) -> timing.Sampler:
    source, target = (tensors.zeros([size], "uint8", device.handle) for _ in range(2))
    return _wall_sampler(lambda: source.copyto(target), device.handle.sync)


def _torch(name: str, args: Sequence[Any], device: Device) -> dict[str, timing.Sampler]:
    if importlib.util.find_spec("torch") is None:
        return {}
    import torch

    from benchmarks.twins import TWINS

    on_gpu = device.name == "gpu"
    if on_gpu and not torch.cuda.is_available():
        return {}
    placed = [torch.from_numpy(arg).to("cuda" if on_gpu else "cpu") for arg in args[:-1]]
    sync = torch.cuda.synchronize if on_gpu else lambda: None
    return {"torch": _wall_sampler(lambda: TWINS[name](*placed), sync)}


def _measure(
    programs: dict[str, Program], name: str, args: list[Any], twin: bool, copy: bool, rounds: int
) -> dict[str, timing.Time]:
    """In the device's process: compare each build's outputs with stock's, then time them all."""
    device = programs["stock"].device

    def outputs(program: Program) -> list[np.ndarray]:
        placed = [tensors.to_tvm(arg, device.handle) for arg in args]
        program.loaded()[name](*placed)
        return tensors.to_numpy(placed)

    expected = outputs(programs["stock"])
    ulps = 16 if any(array.dtype == np.float16 for array in expected) else 256
    for build in BUILDS[1:]:
        if found := compare.differences(expected, outputs(programs[build]), ulps):
            raise ValueError(f"{name}, built as {build}, is not as on stock: {found[0]}")

    placed = [tensors.to_tvm(arg, device.handle) for arg in args]
    samplers = {b: timing.sampler(programs[b], name, placed, _SAMPLE_SECONDS) for b in BUILDS}
    if twin:
        samplers |= _torch(name, args, device)
    if copy:
        samplers["copy"] = _copy(args[-1].nbytes, device)
    return timing.interleaved(samplers, rounds)


def _copy_bandwidth(device: Device, rounds: int) -> float:
    size = 1 << 28  # beyond any cache
    return 2 * size / timing.interleaved({"copy": _copy(size, device)}, rounds)["copy"].median


def _rows(device: Device, workload: Workload, scales: Sequence[str], rounds: int) -> Iterator[Any]:
    for scale, programs in _builds(device, workload, scales):
        for name in common.progress(list(workload.functions), f"{workload.name}, {scale}"):
            sizes = workload.sizes(name, scale)
            args = inputs.generate(workload.mod[name], sizes)
            extras = workload.has_twins, name in workload.layout
            times = device.call(_measure, programs, name, args, *extras, rounds)
            yield {
                "workload": workload.name,
                "scale": scale,
                "function": name,
                "sizes": sizes,
                "layout": name in workload.layout,
                "seconds": {build: dataclasses.asdict(t) for build, t in times.items()},
            }


def _show(rows: list[dict[str, Any]]) -> None:
    columns = (*BUILDS, "torch", "copy")
    for group in dict.fromkeys((row["workload"], row["scale"]) for row in rows):
        own = [row for row in rows if (row["workload"], row["scale"]) == group]
        times = {
            row["function"]: {b: t["median"] for b, t in row["seconds"].items()} for row in own
        }
        times["all"] = {b: sum(medians[b] for medians in times.values()) for b in BUILDS}
        table = common.table(f"{', '.join(group)} (us)", *columns, "speed-up", "over constant")
        for name, t in times.items():
            cells = [f"{t[build] * 1e6:,.1f}" if build in t else "" for build in columns]
            ratios = f"{t['stock'] / t['ours']:.2f}x", f"{t['ours'] / t['constant'] - 1:+.0%}"
            table.add_row(name, *cells, *ratios)
        common.out.print(table, "")


def main(
    names: Names = None,
    output: Annotated[Path, typer.Option(help="For speed.json and speed.png.")] = Path("results"),
    llvm: Annotated[bool, typer.Option("--llvm", help="Time unscheduled CPU builds.")] = False,
    small: Annotated[bool, typer.Option("--small", help="Only the small shapes.")] = False,
    rounds: Rounds = 15,
) -> None:
    device = Device("llvm" if llvm else "gpu")
    gpu = None if llvm else toolchain.gpu()
    output.mkdir(parents=True, exist_ok=True)
    results: dict[str, Any] = {
        "hardware": gpu.name if gpu else "CPU (llvm)",
        "tvm": tvm.__version__,
        "copy_bytes_per_second": device.call(_copy_bandwidth, device, rounds),
        "kernels": [],
    }
    for name in workloads.named(names):
        workload = workloads.load(name, device.target)
        results["kernels"] += _rows(device, workload, SCALES[:1] if small else SCALES, rounds)
        files.write_whole(output / "speed.json", json.dumps(results, indent=2))
    with files.replacing(output / "speed.png") as partial:
        plot.draw(results, partial)
    _show(results["kernels"])
    bandwidth = results["copy_bytes_per_second"] / 1e9
    common.out.print(f"On {results['hardware']}, where a copy moves {bandwidth:,.0f} GB/s.")


if __name__ == "__main__":
    run(main, __doc__)
