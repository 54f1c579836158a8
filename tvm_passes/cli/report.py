"""tvm-passes report"""

import itertools
import warnings
from collections import Counter
from collections.abc import Sequence
from pathlib import Path
from typing import Annotated, Any

import tvm
import typer
from rich.table import Table
from tvm.target import Target

from tvm_passes.cli import common, shapes
from tvm_passes.cli.common import out
from tvm_passes.execution import inputs, modules, profiler, toolchain
from tvm_passes.execution.errors import explained
from tvm_passes.execution.profiler import Cost
from tvm_passes.pipeline.tracing import trace
from tvm_passes.tools import report as counting
from tvm_passes.tools.report import Figures, Row, Version

_SUMMED = ("instructions", "divisions", "spills")
_BUILDS = ("stock", "ours")
_COLUMNS = 100
_LONGEST_CONDITION = 80

CardName = Annotated[
    str | None,
    typer.Option(
        "--card",
        metavar="NAME",
        help=f"Estimate for this card: {', '.join(card.name for card in profiler.CARDS)}.",
    ),
]
Plot = Annotated[
    Path | None,
    typer.Option("--plot", metavar="PATH", help="Draw the estimates, as .png, .svg or .pdf."),
]
Counts = Annotated[
    bool, typer.Option("--counts", help="Show static instructions, registers and divisions too.")
]


def report(
    file: common.File,
    shape: common.Shapes = None,
    function: common.Functions = None,
    config: common.Config = None,
    arch: common.Arch = None,
    json: common.Json = False,
    card: CardName = None,
    plot: Plot = None,
    counts: Counts = False,
    bound: common.Bounds = None,
    work_dir: common.WorkDir = None,
) -> None:
    """Estimate each kernel's time, with and without the passes.

    Needs no GPU. Only the kernels that a call launches count. A size that is not given is 64.
    """
    asked, options = shapes.parse(shape), common.load_options(config)
    named = None if card is None else profiler.card_named(card)
    target = toolchain.cuda_target(arch or (named.arch if named else None))
    arch = str(target.attrs["arch"])
    if named and arch.rstrip("af") != named.arch:
        raise ValueError(f"the {named.name} is {named.arch}, but --arch is {arch}")
    if plot:
        from tvm_passes.tools import report_plot  # matplotlib is slow to import

        report_plot.check_format(plot)
        common.check_output(plot, file, config)
        with explained("--plot has nothing to draw"):
            profiler.card_for(arch)
    loaded = common.tuned(common.load(file, bound), target, work_dir, options)
    with explained(str(file)):
        with trace() as lowering:
            lowered = modules.lowered(loaded, target)
        mod = modules.tir_of_lowered(lowered, target)
        functions = modules.chosen(modules.entries(mod), function)
        if not functions:
            raise ValueError("it has no kernels")
        callers = modules.entries(loaded) if modules.is_model(loaded) else {}
        given = shapes.resolve(asked, (callers or functions).values(), functions.values())
        calls, sizes = _run_model(lowered, callers, given, target) if callers else (None, None)
        mod = modules.only(mod, functions)
        rows = counting.report(mod, functions, given, target, options, named, calls, lowering)
    if json:
        common.emit_json(as_json(rows, arch))
    else:
        show(rows, arch, counts, sizes)
    if plot:
        report_plot.draw(rows, f"{file.name}: {_subject(rows, arch, sizes)}", plot)


def _run_model(
    lowered: tvm.IRModule, entries: dict[str, Any], given: inputs.Sizes, target: Target
) -> tuple[counting.Calls | None, inputs.Sizes | None]:
    """The calls that a model makes, and its sizes. Both are None if it needs more than shapes."""
    entries = {"main": entries["main"]} if "main" in entries else entries
    sizes: dict[str, int | float] = {}
    try:
        args = {}
        for name, func in entries.items():
            sizes |= inputs.complete(func, given, [inputs.DEFAULT_SIZE])
            args[name] = inputs.placeholders(func, sizes)
        return counting.model_calls(lowered, args, target), sizes
    except ValueError as error:
        warnings.warn(f"{error}; so each function is called once by itself", stacklevel=1)
        return None, None


def _static_totals(rows: Sequence[Row], build: str) -> dict[str, int]:
    return {name: sum(getattr(getattr(row, build), name) for row in rows) for name in _SUMMED}


def _cost_json(cost: Cost | None, launches: int) -> dict[str, Any]:
    fields = dict.fromkeys(Cost().as_json()) if cost is None else cost.as_json()
    return fields | {"launches": launches}


def as_json(rows: Sequence[Row], arch: str) -> dict[str, Any]:
    def entry(figures: Figures) -> dict[str, Any]:
        fields = {name: value for name, value in vars(figures).items() if name != "cost"}
        return fields | _cost_json(figures.cost, figures.launches)

    def function(row: Row) -> dict[str, Any]:
        fields = {name: value for name, value in vars(row).items() if name != "card"}
        versions = [vars(version) for version in row.versions]
        return fields | {"stock": entry(row.stock), "ours": entry(row.ours), "versions": versions}

    def total(build: str, cost: Cost) -> dict[str, Any]:
        launches = sum(getattr(row, build).launches for row in rows)
        known = cost if counting.costs(rows) else None
        return _static_totals(rows, build) | _cost_json(known, launches)

    return {
        "arch": arch,
        "card": rows[0].card and rows[0].card.name,
        "functions": [function(row) for row in rows],
        "total": {b: total(b, c) for b, c in zip(_BUILDS, counting.total_costs(rows), strict=True)},
    }


def _subject(rows: Sequence[Row], arch: str, sizes: inputs.Sizes | None) -> str:
    card, given = rows[0].card, ", ".join(f"{n}={size}" for n, size in (sizes or {}).items())
    at = common.describe_sizes(rows) if sizes is None else given or "constant shapes"
    return f"{f'the {card.name} ({arch})' if card else arch} at {at}"


def show(
    rows: Sequence[Row], arch: str, counts: bool = False, sizes: inputs.Sizes | None = None
) -> None:
    """For a model, the heading gives its `sizes` in place of those of each function."""
    _say(f"Stock TVM and tvm_passes, for {_subject(rows, arch, sizes)}")
    if estimated := counting.costs(rows):
        _show_estimates(rows)
    if rows[0].card is None:
        _say(f"\nThere is no estimate of time: {rows[0].ours.not_profiled}.")
    elif missing := [row for row in rows if row.function not in estimated]:
        _say("\nNot profiled, and left out of the total:")
        for row in missing:
            reason = row.ours.not_profiled or f"in stock, {row.stock.not_profiled}"
            _say(f"  {row.function}: {reason}")
    if counts or not estimated:
        _show_counts(rows)
    _show_versions(rows)

    fired = sum((Counter(row.rules) for row in rows), Counter[str]())
    rules = common.table("rule", "fired")
    for name, count in fired.most_common():
        rules.add_row(name, f"{count:,}")
    out.print()
    out.print(rules if fired else "No rule fired.")

    if left := [(row.function, e) for row in rows for e in row.divisions_left]:
        out.print("\nRun-time divisions that are left:")
        for name, expression in left:
            out.print(f"  {name}: {expression}", soft_wrap=True)


def _say(what: Any) -> None:
    out.print(what, width=_COLUMNS)


def _show_estimates(rows: Sequence[Row]) -> None:
    totals = counting.total_costs(rows)

    def cells(stock: Cost, ours: Cost) -> list[str]:
        times = [f"{ours.launches:,}", *(f"{cost.estimated_us:,.1f}" for cost in (stock, ours))]
        if not ours.launches:
            return times
        return [
            *times,
            f"{stock.estimated_us / ours.estimated_us:.2f}x",
            f"{ours.estimated_us / totals[1].estimated_us:.0%}",
            f"{ours.bandwidth_share:.0%}",
            ours.limit,
            f"{ours.access_width} B",
            f"{ours.occupancy:.0%}",
        ]

    headings = "launches", "stock", "ours", "gain", "share", "bandw.", "limit", "width", "occup."
    table = common.table("estimated µs", *headings)
    table.padding = (0, 0, 0, 1)
    for name, pair in counting.costs(rows).items():
        table.add_row(name, *cells(*pair))
    table.add_section()
    table.add_row("total", *cells(*totals)[:6], style="bold")
    out.print()
    _say(table)
    _say("\nTimes are estimates from the machine code, not measurements; `bench` measures.")


def _when(version: Version, before: Version | None) -> str:
    if before and before.conditions == version.conditions:
        return "and then this"  # a version of several kernels
    if not version.conditions:
        return "else" if before else "always"
    short = [text for text in version.conditions if len(text) <= _LONGEST_CONDITION]
    if left := len(version.conditions) - len(short):
        short.append(f"{left} long check{'s' * (left > 1)} (see --json)")
    return ("else if " if before else "if ") + " and ".join(short)


def _show_versions(rows: Sequence[Row]) -> None:
    _say("\nVersions. A launch takes the first whose conditions hold, and * marks those that run.")
    for row in (row for row in rows if row.versions):
        _say(f"\n{row.function}")
        table = Table.grid(padding=(0, 0, 0, 1), pad_edge=True)
        for _ in range(3):
            table.add_column(no_wrap=True)
        table.add_column(overflow="fold")
        for _, group in itertools.groupby(row.versions, key=lambda version: version.launch):
            for before, version in itertools.pairwise([None, *group]):
                assert version is not None
                name = version.kernel.removeprefix(f"{row.function}_")
                mark, width = "*" if version.runs else " ", "32-bit" if version.narrowed else ""
                table.add_row(mark, name, width, _when(version, before))
        _say(table)


def _show_counts(rows: Sequence[Row]) -> None:
    def cells(stock: dict[str, Any], ours: dict[str, Any]) -> list[str]:
        before, after = stock["instructions"], ours["instructions"]
        pairs = [f"{stock[name]:,} -> {ours[name]:,}" if name in ours else "" for name in columns]
        return [pairs[0], f"{after / before - 1:+.0%}" if before else "", *pairs[1:]]

    totals = [_static_totals(rows, build) for build in _BUILDS]
    spills = ["spills"] if any(total["spills"] for total in totals) else []
    columns = ["instructions", "registers", "divisions", *spills]
    table = common.table("stock -> ours", columns[0], "", *columns[1:])
    for row in rows:
        table.add_row(row.function, *cells(vars(row.stock), vars(row.ours)))
    table.add_section()
    table.add_row("total", *cells(*totals), style="bold")
    out.print()
    _say(table)
    _say("\nThese are static counts, not times. Divisions are those by a run-time integer.")
