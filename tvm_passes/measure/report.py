"""What the passes did to the machine code of the kernels that a module launches."""

import dataclasses
from collections.abc import Mapping
from typing import Any

import tvm
import tvm_ffi
from tvm import tirx
from tvm.target import Target

from tvm_passes.core import ir
from tvm_passes.measure import inputs, sass
from tvm_passes.measure.build import OURS, STOCK, snapshots
from tvm_passes.measure.devices import Device, Program
from tvm_passes.measure.errors import explained
from tvm_passes.options import Options
from tvm_passes.tracing import trace

_LONGEST_EXPANSION = 40  # nodes: past that, the names of shared values are easier to read


@dataclasses.dataclass(frozen=True)
class Figures:
    """The kernels that one call launches, each counted once. Registers are the most of any."""

    kernels: list[str]
    instructions: int
    registers: int
    divisions: int
    spills: int


@dataclasses.dataclass(frozen=True)
class Row:
    function: str
    sizes: inputs.Sizes
    stock: Figures
    ours: Figures
    passes: list[str]
    rules: dict[str, int]
    divisions_left: list[str]


def _figures(program: Program, code: dict[str, sass.Kernel], name: str, args: list[Any]) -> Figures:
    names = list(dict.fromkeys(launch.kernel for launch in program.launches(*args, function=name)))
    kernels = [code[kernel] for kernel in names]
    return Figures(
        names,
        sum(kernel.instructions for kernel in kernels),
        max((kernel.registers for kernel in kernels), default=0),
        sum(kernel.divisions for kernel in kernels),
        sum(kernel.spills for kernel in kernels),
    )


def _divisions(kernel: tirx.PrimFunc, whole: tirx.PrimFunc) -> list[str]:
    """A kernel's divisions by run-time integers. `whole` is its function before the split."""
    shared = {
        s.var.name: s.value
        for func in (whole, kernel)
        for s in ir.substatements(func.body)
        if isinstance(s, tirx.Bind) and s.var.name.startswith("cse_v")
    }

    def readable(e: ir.Expr) -> str:
        for _ in shared:
            longer = tvm_ffi.structural_map(e, (tvm.ir.Var, lambda v: shared.get(v.name, v)))
            if longer.same_as(e) or len(list(ir.subexpressions(longer))) > _LONGEST_EXPANSION:
                break
            e = longer
        return _infix(e)

    roots = [e for s in ir.substatements(kernel.body) for e in ir.parts(s)[0]]
    return [
        readable(e)
        for e in ir.subexpressions(*reversed(roots))
        if isinstance(e, ir.DIVISIONS)
        and ir.is_integer(ir.dtype_of(e))
        and ir.variables(e.b)
        + [c for c in ir.subexpressions(e.b) if isinstance(c, tvm.ir.TensorLoad)]
    ]


_OPERATORS = {
    tirx.Add: ("+", 1),
    tirx.Sub: ("-", 1),
    tirx.Mul: ("*", 2),
    tirx.Div: ("/", 2),
    tirx.Mod: ("%", 2),
    tirx.FloorDiv: ("//", 2),
    tirx.FloorMod: ("%", 2),
}


def _infix(e: ir.Expr, binding: int = 0) -> str:
    """An integer expression without its casts and types, which hide its structure."""
    e = ir.unkept(e)
    if type(e) in _OPERATORS:
        symbol, own = _OPERATORS[type(e)]
        text = f"{_infix(e.a, own)} {symbol} {_infix(e.b, own + 1)}"
        return f"({text})" if own < binding else text
    if isinstance(e, tirx.Cast):
        return _infix(e.value, binding)
    if isinstance(e, tvm.ir.TensorLoad) and isinstance(e.source, tvm.ir.Var):
        return f"{e.source.name}[{', '.join(map(_infix, e.indices))}]"
    if isinstance(e, tirx.IntImm):
        return str(e.value)
    if isinstance(e, tvm.ir.Var):
        return str(e.name)
    text = str(e).splitlines()[-1]
    return text if isinstance(e, tvm.ir.Call) else f"({text})"


def report(
    mod: tvm.IRModule, sizes: Mapping[str, inputs.Sizes], target: Target, options: Options
) -> list[Row]:
    """A row for each function in `sizes`. Its real host code says which kernels count."""
    device, arch = Device("emulator"), str(target.attrs["arch"])
    with explained("stock TVM cannot build it, so there is nothing to compare with"):
        stock = device.build(mod, STOCK, target=target)
    with trace() as traced, snapshots() as seen:
        ours = device.build(mod, OURS, options, target=target)
    builds = [(program, sass.kernels(program.source, arch)) for program in (stock, ours)]
    rows = []
    for name, chosen in sizes.items():
        with explained(f"{name} cannot be called at {dict(chosen)}"):
            args = inputs.placeholders(mod[name], chosen)
            before, after = (_figures(program, code, name, args) for program, code in builds)
        left = [e for k in after.kernels for e in _divisions(seen.final[k], seen.unsplit[name])]
        rules = dict(traced.rules[name].most_common()) if name in traced.rules else {}
        passes = traced.passes.get(name, [])
        rows.append(Row(name, chosen, before, after, passes, rules, list(dict.fromkeys(left))))
    return rows
