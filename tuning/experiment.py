"""Compare four builds of each workload: stock, passes, stock tuned and passes tuned.

    python tuning/experiment.py --config configs/tune_llvm.toml --work-dir results/llvm
    python tuning/experiment.py --config configs/tune_llvm.toml --untuned --leave-one-out

Tables go to standard output as Markdown. A second run on the same directory reuses its trials.
"""

import argparse
import dataclasses
import statistics
import sys
from pathlib import Path

from tvm_passes import Options, autotune
from tvm_passes.autotune import Build

Scores = dict[str, dict[str, list[float]]]


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--config", type=Path, required=True)
    how = parser.add_mutually_exclusive_group(required=True)
    how.add_argument("--work-dir", type=Path, help="tune, and keep the records here")
    how.add_argument("--untuned", action="store_true", help="compare only stock and passes")
    parser.add_argument("--trials", type=int, help="for each pipeline, shared by the workloads")
    parser.add_argument("--rounds", type=int, default=7, help="measurements of each build")
    parser.add_argument("--leave-one-out", action="store_true", help="switch off each pass in turn")
    parser.add_argument("--estimate", action="store_true", help="count instructions; time nothing")
    return parser.parse_args()


def without_each_pass(build: Build) -> dict[str, Build]:
    passes = [field.name for field in dataclasses.fields(Options) if field.default]
    return {
        f"without {name}": dataclasses.replace(
            build, options=dataclasses.replace(build.options, **{name: False})
        )
        for name in passes
        if getattr(build.options, name)
    }


def measure(config: autotune.Config, arguments: argparse.Namespace) -> Scores:
    mod = config.load()
    common = {name: getattr(config, name) for name in ("shapes", "functions", "runner", "timeout")}
    builds = {"stock": Build(stock=True), "passes": Build(options=config.options)}
    if arguments.work_dir:
        if config.trials is None:
            raise ValueError("give --trials, or set 'trials' in the config")
        for label, build in list(builds.items()):
            folder = arguments.work_dir / label
            builds[f"{label} tuned"] = dataclasses.replace(build, work_dir=folder)
            how = {"stock": build.stock, "options": build.options}
            autotune.tune(mod, config.target, folder, config.trials, **how, **common)
    if arguments.leave_one_out:
        builds |= without_each_pass(builds.get("passes tuned", builds["passes"]))
    return autotune.compare(mod, config.target, builds, rounds=arguments.rounds, **common)


def figure(rounds: list[float], estimate: bool) -> str:
    """The median, and half of the range between the quartiles as a share of it."""
    middle = statistics.median(rounds)
    if estimate:
        return f"{middle:,.0f}"
    if len(rounds) == 1:
        return f"{middle * 1e6:,.1f}"
    low, _, high = statistics.quantiles(rounds, method="inclusive")
    return f"{middle * 1e6:,.1f} ±{(high - low) / 2 / middle:.0%}"


def ratio(scores: dict[str, list[float]], above: str, below: str) -> str:
    """The median of the rounds' own ratios, which a slow spell of the machine does not move."""
    pairs = zip(scores[above], scores[below], strict=True)
    return f"{statistics.median(a / b for a, b in pairs):.2f}x"


def print_table(caption: str, header: list[str], rows: list[list[str]]) -> None:
    print(f"{caption}\n")
    for row in [header, ["---"] + ["---:"] * (len(header) - 1), *rows]:
        print(f"| {' | '.join(row)} |")
    print()


def show(scores: Scores, estimate: bool) -> None:
    labels = list(next(iter(scores.values())))
    columns = [label for label in labels if not label.startswith("without")]
    unit = "Estimate: static instructions, not times." if estimate else "Times in µs."
    rows = [
        [name, *(figure(row[label], estimate) for label in columns), ratio(row, "stock", "passes")]
        for name, row in scores.items()
    ]
    print_table(unit, ["workload", *columns, "stock / passes"], rows)
    if left_out := labels[len(columns) :]:
        what = "Estimate: static instructions" if estimate else "Time"
        rows = [
            [label, *(ratio(row, label, columns[-1]) for row in scores.values())]
            for label in left_out
        ]
        print_table(f"{what} against '{columns[-1]}'.", ["build", *scores], rows)


def main() -> None:
    arguments = parse_arguments()
    try:
        config = autotune.Config.from_toml(arguments.config)
        if arguments.trials is not None:
            config = dataclasses.replace(config, trials=arguments.trials)
        if arguments.estimate:
            config = dataclasses.replace(config, runner="estimate")
        show(measure(config, arguments), config.runner == "estimate")
    except (ValueError, OSError, autotune.TuningError) as error:
        sys.exit(f"experiment: {error}")


if __name__ == "__main__":
    main()
