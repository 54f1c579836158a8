"""What the passes did to the kernels that a module launches: their code, and their cost."""

import dataclasses
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from contextlib import suppress
from typing import Any, TypeAlias

import tvm
from tvm.target import Target

from tvm_passes.execution import inputs, sass
from tvm_passes.execution.build import OURS, STOCK, build, snapshots
from tvm_passes.execution.devices import Device, Program
from tvm_passes.execution.errors import explained
from tvm_passes.execution.profiler import Card, Cost, NotProfiled, Profiler, card_for, host
from tvm_passes.options import Options
from tvm_passes.pipeline.bound_passes import note_assumptions
from tvm_passes.pipeline.tracing import Trace, trace, versions_of
from tvm_passes.tools import divisions
from tvm_passes.versions import launches

Calls: TypeAlias = Mapping[str, Sequence[list[Any]]]
"""For each TIR function, the arguments of each call."""


@dataclasses.dataclass(frozen=True)
class Figures:
    """The kernels that one build of a function launches.

    `instructions`, `divisions` and `spills` are sums over those kernels, each counted once however
    often it is launched. `registers` is the largest of any of them.
    """

    kernels: list[str]
    instructions: int
    registers: int
    divisions: int
    spills: int
    launches: int
    cost: Cost | None
    not_profiled: str | None
    """Why there is no cost."""


@dataclasses.dataclass(frozen=True)
class Version:
    """One kernel of our build.

    Those with the same `launch` are alternatives: the first whose conditions hold is launched.
    """

    kernel: str
    launch: int
    conditions: list[str]
    narrowed: bool
    """Whether NarrowIndices gave it 32-bit indices."""
    runs: bool


@dataclasses.dataclass(frozen=True)
class Row:
    function: str
    sizes: inputs.Sizes
    stock: Figures
    ours: Figures
    passes: list[str]
    rules: dict[str, int]
    divisions_left: list[str]
    card: Card | None
    versions: list[Version] = dataclasses.field(default_factory=list)


def costs(rows: Iterable[Row]) -> dict[str, tuple[Cost, Cost]]:
    """Stock's cost and ours, for each function that has both, slowest in our build first."""
    found = {
        row.function: (row.stock.cost, row.ours.cost)
        for row in rows
        if row.stock.cost is not None and row.ours.cost is not None
    }
    return dict(sorted(found.items(), key=lambda item: -item[1][1].estimated_us))


def total_costs(rows: Iterable[Row]) -> tuple[Cost, Cost]:
    """Stock's total and ours, over the functions that have a cost in both builds."""
    pairs = costs(rows).values()
    return sum((stock for stock, _ in pairs), Cost()), sum((ours for _, ours in pairs), Cost())


class _Build:
    def __init__(self, program: Program, arch: str, card: Card | None) -> None:
        self._program, self._arch = program, arch
        self._profiler = Profiler(program, dataclasses.replace(card, arch=arch)) if card else None
        self._code = (
            self._profiler.machine_code if self._profiler else sass.kernels(program.source, arch)
        )

    def figures(self, name: str, calls: Sequence[list[Any]], are_made: bool) -> Figures:
        """Without `are_made`, the model never calls this function, so it costs no time.

        `calls` then only choose the kernels whose instructions are counted.
        """
        recorded = [call for args in calls for call in host.calls(self._program, args, name)]
        names = list(dict.fromkeys(launch.kernel for call in recorded for launch in call.launches))
        kernels, made = [self._code[kernel] for kernel in names], recorded if are_made else []
        cost, problem = None, f"the profiler has no card for {self._arch}"
        if self._profiler:
            profile = self._profiler.of(made)
            problem = "; ".join(f"{kernel}: {why}" for kernel, why in profile.problems.items())
            cost = None if problem else profile.total
        return Figures(
            names,
            sum(kernel.instructions for kernel in kernels),
            max((kernel.registers for kernel in kernels), default=0),
            sum(kernel.divisions for kernel in kernels),
            sum(kernel.spills for kernel in kernels),
            sum(len(call.launches) for call in made),
            cost,
            problem or None,
        )


def _callable_sizes(stock: Program, name: str, func: Any, given: inputs.Sizes) -> inputs.Sizes:
    """`given`, with defaults for the rest. Scalars are 1, or 0 if the host code refuses 1."""

    def attempt(scalar: int) -> inputs.Sizes:
        sizes = inputs.complete(func, given, [inputs.DEFAULT_SIZE], scalar)
        chosen = ",".join(f"{n}={value}" for n, value in sizes.items() if n in given)
        rest = ",".join(f"{n}={value}" for n, value in sizes.items() if n not in given)
        flags = f" with --shape {chosen}" if chosen else ""
        with explained(f"{name} cannot be called{flags}{f' (by default, {rest})' if rest else ''}"):
            stock.launches(*inputs.placeholders(func, sizes), function=name)
        return sizes

    try:
        return attempt(1)
    except ValueError:
        with suppress(ValueError):
            return attempt(0)
        raise


def model_calls(lowered: tvm.IRModule, args: Mapping[str, list[Any]], target: Target) -> Calls:
    """What a `modules.lowered` model calls when each entry point in `args` runs once."""
    device, calls = Device("emulator"), defaultdict(list)
    with explained("stock TVM cannot build it"), device.compiling():
        program = device.adopt(build(lowered, target, STOCK))
    for entry, given in args.items():
        with explained(f"{entry} cannot be called"):
            for call in host.calls(program, given, entry):
                calls[call.function].append(call.args)
    return dict(calls)


def report(
    mod: tvm.IRModule,
    names: Iterable[str],
    given: inputs.Sizes,
    target: Target,
    options: Options,
    card: Card | None = None,
    calls: Calls | None = None,
    lowering: Trace | None = None,
) -> list[Row]:
    """A row for each named function. Its host code is run to see which kernels it launches.

    Without `calls`, each function is called once, at the `given` sizes. `lowering` is the trace
    taken while a model was lowered, which gives a kernel's sizes the model's names.
    """
    device, arch = Device("emulator"), str(target.attrs["arch"])
    with suppress(NotProfiled):
        card = card or card_for(arch)
    with explained("stock TVM cannot build it, so there is nothing to compare with"):
        with target:  # stock's CUDA build aborts on an assumption
            plain = note_assumptions()(mod)
        stock = device.build(plain, STOCK, target=target)
    with trace() as traced, snapshots() as seen:
        ours = device.build(mod, OURS, options, target=target)

    def arguments(name: str) -> tuple[inputs.Sizes, Sequence[list[Any]]]:
        if calls and name in calls:
            return inputs.sizes_in(mod[name], calls[name][0]), calls[name]
        sizes = _callable_sizes(stock, name, mod[name], given)
        return sizes, [inputs.placeholders(mod[name], sizes)]

    chosen = {name: arguments(name) for name in names}
    builds, rows = [_Build(program, arch, card) for program in (stock, ours)], []
    for name, (sizes, args) in chosen.items():
        with explained(f"{name} cannot be called"):
            before, after = (b.figures(name, args, calls is None or name in calls) for b in builds)
        left = [
            e for k in after.kernels for e in divisions.left_in(seen.final[k], seen.unsplit[name])
        ]
        rules = dict(traced.rules[name].most_common()) if name in traced.rules else {}
        passes = traced.passes.get(name, [])
        versions = [
            Version(
                **vars(listed),
                narrowed=launches.has_mark(seen.final[listed.kernel].body, launches.NARROWED),
                runs=listed.kernel in after.kernels,
            )
            for listed in versions_of(name, traced, lowering)
        ]
        left = list(dict.fromkeys(left))
        rows.append(Row(name, sizes, before, after, passes, rules, left, card, versions))
    return rows
