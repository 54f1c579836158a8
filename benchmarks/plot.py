"""Draw the results of `benchmarks.speed`."""

from pathlib import Path
from typing import Any

import numpy as np
from matplotlib.figure import Figure

_COLOURS = {
    "force32": "#999999",
    "constant": "#e69f00",
    "ours": "#0072b2",
    "torch": "#cc79a7",
    "copy": "#009e73",
}


def draw(results: dict[str, Any], path: Path) -> None:
    """A panel for each workload and scale, with each build's speed as a multiple of stock's."""
    rows = results["kernels"]
    names, scales = (list(dict.fromkeys(row[key] for row in rows)) for key in ("workload", "scale"))
    counts = [sum(row["workload"] == name for row in rows) / len(scales) + 1 for name in names]
    figure = Figure(figsize=(7 * len(scales), 0.5 * sum(counts) + 1.5), layout="constrained")
    panels = figure.subplots(len(names), len(scales), squeeze=False, height_ratios=counts)
    legend = {}
    for (i, j), panel in np.ndenumerate(panels):
        own = [row for row in rows if (row["workload"], row["scale"]) == (names[i], scales[j])]
        for y, row in enumerate(own):
            for place, (build, colour) in enumerate(_COLOURS.items()):
                if time := row["seconds"].get(build):
                    ratio = row["seconds"]["stock"]["median"] / time["median"]
                    error = ratio * time["spread"] / time["median"] / 2
                    at = y + (place - 2) * 0.17
                    legend[build] = panel.barh(at, ratio, 0.17, xerr=error, color=colour)
        panel.axvline(1, color="black", linewidth=0.8)
        panel.set_yticks(range(len(own)), [row["function"] for row in own])
        panel.invert_yaxis()
        panel.set_title(f"{names[i]}, {scales[j]} shapes")
    figure.suptitle(f"Speed as a multiple of stock TVM's, on {results['hardware']}")
    figure.legend(list(legend.values()), list(legend), loc="outside lower center", ncols=5)
    figure.savefig(path, dpi=110)
