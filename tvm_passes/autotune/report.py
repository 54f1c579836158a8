"""What a tuning run shows: a progress bar, a table and a plot."""

import dataclasses
import io
import itertools
import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path

from rich import box, progress
from rich.console import Console
from rich.table import Table
from rich.text import Text

from tvm_passes.execution.files import write_whole

ESTIMATE = "Estimate: static instruction counts, not times. Nothing ran on a GPU."


@dataclasses.dataclass(frozen=True)
class Result:
    """One function's outcome. Scores are seconds, or instructions in an estimate."""

    name: str
    untuned: float | None
    tuned: float | None
    scores: tuple[float | None, ...]
    """Every stored trial in order, with None for each that failed."""
    note: str
    """Why it took no more trials, if that was not the budget."""


@dataclasses.dataclass(frozen=True)
class Report:
    """What `tune` found. It prints as a table."""

    results: tuple[Result, ...]
    skipped: Mapping[str, str]
    """The kernels that cannot be tuned, and why."""
    estimate: bool
    plot: Path

    @property
    def trials(self) -> int:
        return sum(len(result.scores) for result in self.results)

    def __str__(self) -> str:
        unit = "estimate, instructions" if self.estimate else "µs"
        gain = "estimated ratio" if self.estimate else "speed-up"
        table = Table("function", box=box.MARKDOWN)
        for heading in (f"untuned ({unit})", f"tuned ({unit})", gain, "trials", "failed"):
            table.add_column(heading, justify="right")
        for r in self.results:
            ratio = f"{r.untuned / r.tuned:.2f}x" if r.untuned and r.tuned else "-"
            scores = (self._format(score) for score in (r.untuned, r.tuned))
            table.add_row(
                Text(r.name), *scores, ratio, f"{len(r.scores)}", f"{r.scores.count(None)}"
            )
        Console(file=(text := io.StringIO()), width=1000, color_system=None).print(table)
        notes = [f"{result.name}: {result.note}" for result in self.results if result.note]
        notes += [f"{name}: not tuned: {why}" for name, why in self.skipped.items()]
        if any(None in result.scores for result in self.results):
            notes.append(f"Why trials failed: {self.plot.with_name('failures.log')}")
        notes += [f"Plot: {self.plot}", *([ESTIMATE] if self.estimate else [])]
        return "\n".join([text.getvalue().strip(), "", *notes])

    def _format(self, score: float | None) -> str:
        if score is None:
            return "-"
        return f"{score:,.0f}" if self.estimate else f"{score * 1e6:,.2f}"


def write(
    directory: Path, results: Sequence[Result], skipped: Mapping[str, str], estimate: bool
) -> Report:
    """Save the plot, and return the report that names it."""
    plot = directory / ("estimate.png" if estimate else "tuning.png")
    write_whole(plot, _plot(results, estimate))
    return Report(tuple(results), skipped, estimate, plot)


def _plot(results: Sequence[Result], estimate: bool) -> bytes:
    from matplotlib.figure import Figure  # slow to import, and of no use to a worker process
    from matplotlib.ticker import MaxNLocator

    figure = Figure(figsize=(8, 4.5), layout="constrained")
    axes = figure.subplots()
    measured = sorted((r for r in results if r.tuned), key=lambda r: -(r.untuned or 0))
    for rank, result in enumerate(measured):
        scores = (math.inf if s is None else s * (1 if estimate else 1e6) for s in result.scores)
        best = list(itertools.accumulate(scores, min))
        style = {"label": result.name} if rank < 10 else {"color": "lightgray", "zorder": 0}
        axes.step(range(1, len(best) + 1), best, ".-", where="post", **style)
    axes.set(xlabel="trials", yscale="log")
    axes.set_ylabel("fewest instructions (estimate)" if estimate else "best time (µs)")
    axes.set_title(ESTIMATE if estimate else "Best time against trials", fontsize="medium")
    axes.xaxis.set_major_locator(MaxNLocator(integer=True))
    if measured:
        figure.legend(loc="outside right upper", fontsize="small")
    figure.savefig(image := io.BytesIO(), format="png", dpi=120)
    return image.getvalue()


@contextmanager
def progress_bar(
    total: int, done: int, estimate: bool, enabled: bool
) -> Iterator[Callable[[str, int], None]]:
    """A bar on stderr. Call what it yields with the function at hand and the trials stored."""
    with progress.Progress(
        progress.TextColumn("Tuning (estimate)" if estimate else "Tuning"),
        progress.BarColumn(),
        progress.MofNCompleteColumn(),
        progress.TimeElapsedColumn(),
        progress.TextColumn("{task.description}", markup=False),
        console=Console(stderr=True),
        refresh_per_second=2,
        disable=not enabled,
    ) as bar:
        line = bar.add_task("", total=max(total, done), completed=done)
        yield lambda name, stored: bar.update(line, description=name, completed=stored)
