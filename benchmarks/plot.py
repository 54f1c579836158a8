"""Draw the results of `benchmarks.speed`."""

import itertools
from pathlib import Path
from typing import Any

import matplotlib
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from benchmarks import summary

_COLOURS = {
    "force32": "#999999",
    "constant": "#f0e442",
    "ours": "#0072b2",
    "control": "#56b4e9",
    "torch": "#cc79a7",
    "compiled": "#e69f00",
    "copy": "#009e73",
}
_SPARE_COLOURS = "#d55e00", "#8c564b", "#000000"


def _ratios(times: dict[str, float]) -> dict[str, float]:
    return {c: times["stock"] / time for c, time in times.items() if time and "stock" in times}


def _panel(panel: Axes, rows: dict[str, summary.Row], colours: dict[str, str]) -> dict[str, Any]:
    """Draw one panel, and return the legend's entries."""
    legend, height = {}, 0.85 / max(len(colours), 1)
    for y, row in enumerate(rows.values()):
        measured, estimated = _ratios(summary.medians(row)), _ratios(summary.estimated(row))
        for place, (column, colour) in enumerate(colours.items()):
            at = y + (place - (len(colours) - 1) / 2) * height
            if ratio := (measured or estimated).get(column):
                time = row["seconds"].get(column)
                error = time and ratio * time["spread"] / time["median"] / 2
                legend[column] = panel.barh(at, ratio - 1, height, left=1, xerr=error, color=colour)
                panel.bar_label(legend[column], [f"{ratio:.1f}"], padding=2, fontsize="small")
            if column in measured and column in estimated:
                marker = {"color": "black", "markerfacecolor": "white", "markersize": 4}
                (legend["estimate"],) = panel.plot(estimated[column], at, "D", **marker)
    panel.set_xscale("log", base=2)
    panel.xaxis.set_major_formatter("{x:.3g}")
    panel.use_sticky_edges = False
    panel.axvline(1, color="black", linewidth=0.8)
    panel.set_yticks(range(len(rows)), list(rows))
    panel.invert_yaxis()
    return legend


@matplotlib.rc_context({"text.parse_math": False})
def draw(results: dict[str, Any], path: Path) -> None:
    """A panel for each group of rows, with each column's speed as a multiple of stock's."""
    groups, spare = summary.groups(results["kernels"]), itertools.cycle(_SPARE_COLOURS)
    columns = dict.fromkeys(
        c for row in results["kernels"] for c in row["seconds"] or row["estimates"]
    )
    colours = {name: _COLOURS.get(name) or next(spare) for name in columns if name != "stock"}
    across = min(len(groups), 4)
    down, tallest = -(-len(groups) // across), max(map(len, groups.values()))
    row_inches = 0.08 + 0.12 * len(colours)
    size = max(5.5 * across, 8), down * (row_inches * tallest + 1) + 0.5
    figure, legend = Figure(figsize=size, layout="constrained"), {}
    for number, (title, rows) in enumerate(groups.items(), 1):
        panel = figure.add_subplot(down, across, number, title=title)
        legend |= _panel(panel, rows, colours)
    where = f"on {results['hardware']}" if results["hardware"] else None
    where = where or f"estimated for the {results['estimated_for']} and not measured"
    figure.suptitle(f"Speed as a multiple of stock TVM's, {where}")
    figure.legend(list(legend.values()), list(legend), loc="outside lower center", ncols=5)
    figure.savefig(path, dpi=100)
