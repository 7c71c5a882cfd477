"""Time calib beside ONNX Runtime's MinMax and, with --all-peers, plain inference, its Percentile and NNCF.

Each figure is a whole call in a fresh process: set-up is on the clock, and imports and loading the samples are not.
calib records in memory, so for a light model the probe and the sensitivity, which a saved dump has, are never made.
"""

import argparse
import os
import sys
from collections.abc import Callable
from functools import partial
from itertools import cycle, islice
from statistics import geometric_mean, median

import tables
import zoo
from contenders import CONTENDERS
from isolation import Call, Cost, measure

OURS = ("calib", "calib-minmax")
RATIOS = (
    ("calib", "ort-minmax"),
    ("calib", "ort-percentile"),
    ("calib", "nncf"),
    ("calib-minmax", "ort-minmax"),
    ("calib-minmax", "nncf"),
)
PATIENCE = 12.0
"""Seconds on one model after which a contender is not repeated, unless it is in `ALWAYS_REPEATED`."""
ALWAYS_REPEATED = (*OURS, "ort-minmax")

Costs = dict[str, Cost]
"""By contender. One that failed is absent."""


def prepare(contender: str, model: str, samples: int) -> Call:
    """Load the samples and the contender, in the process that is measured."""
    sys.stdout = open(os.devnull, "w")  # noqa: SIM115  The peers print their progress until the process ends.
    feeds = list(islice(cycle(zoo.samples(model)), samples))  # A pool that is too small repeats.
    return CONTENDERS[contender].prepare(zoo.model(model), feeds)


def attempt(contender: str, model: str, samples: int) -> Cost | None:
    """Measure one call. A peer that fails is a result; a failure of ours is an error."""
    try:
        cost = measure(partial(prepare, contender, model, samples))
    except Exception as error:
        if contender in OURS:
            raise
        print(f"{model} {contender}: fails with {type(error).__name__}: {error}", file=sys.stderr)
        return None
    print(f"{model} {contender}: {cost.seconds:.2f} s, {cost.megabytes:.0f} MB", file=sys.stderr)
    return cost


def race(model: str, contenders: list[str], samples: int, repeats: int) -> Costs:
    """Give each contender's median time and highest peak. They take turns, so that drift touches all alike."""
    zoo.sample_file(model)
    zoo.model(model).read_bytes()  # Fills the page cache, or the first contender would pay for the disk.
    runs: dict[str, list[Cost]] = {contender: [] for contender in contenders}
    for _ in range(repeats):
        for contender, costs in list(runs.items()):
            if contender not in ALWAYS_REPEATED and sum(cost.seconds for cost in costs) >= PATIENCE:
                continue
            if cost := attempt(contender, model, samples):
                costs.append(cost)
            else:
                del runs[contender]
    return {
        contender: Cost(median(cost.seconds for cost in costs), max(cost.megabytes for cost in costs))
        for contender, costs in runs.items()
    }


def print_costs(title: str, results: dict[str, Costs], contenders: list[str], cell: Callable[[Cost], str]) -> None:
    """One row for each model, one column for each contender."""
    rows = [
        [model, *(cell(costs[contender]) if contender in costs else "fails" for contender in contenders)]
        for model, costs in results.items()
    ]
    tables.table(title, ["Model", *(CONTENDERS[contender].title for contender in contenders)], rows)


def print_ratios(results: dict[str, Costs], contenders: list[str]) -> None:
    """How many times as fast we are as each peer."""
    columns = {
        f"{CONTENDERS[ours].title} against {CONTENDERS[peer].title}": {
            model: costs[peer].seconds / costs[ours].seconds for model, costs in results.items() if peer in costs
        }
        for ours, peer in RATIOS
        if ours in contenders and peer in contenders
    }
    if not columns:
        return
    ratios = columns.values()
    rows = [[model, *(f"{column[model]:.2f}x" if model in column else "" for column in ratios)] for model in results]
    rows.append(["Geometric mean", *(f"{geometric_mean(column.values()):.2f}x" if column else "" for column in ratios)])
    tables.table("Speed-up. A mean leaves out the models on which that peer fails.", ["Model", *columns], rows)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--models", nargs="+", choices=zoo.MODELS, default=zoo.STANDARD)
    parser.add_argument("--contenders", nargs="+", choices=CONTENDERS, default=ALWAYS_REPEATED)
    parser.add_argument("--all-peers", action="store_const", const=list(CONTENDERS), dest="contenders")
    parser.add_argument(
        "--held-out", action="store_true", help=f"also {' and '.join(zoo.UNTUNED)}, apart from the mean"
    )
    parser.add_argument("--samples", type=int, default=128)
    parser.add_argument("--repeats", type=int, default=3, help="fewer for the slow peers")
    options = parser.parse_args()
    if min(options.samples, options.repeats) < 1:
        parser.error("--samples and --repeats must be at least 1")

    contenders, models = options.contenders, [*options.models, *zoo.UNTUNED * options.held_out]
    for contender in filter(OURS.__contains__, contenders):
        measure(partial(prepare, contender, models[0], 2))  # Fills Numba's disk cache.
    results = {model: race(model, contenders, options.samples, options.repeats) for model in models}
    title = f"Seconds for {options.samples} samples, set-up included."
    print_costs(title, results, contenders, lambda cost: f"{cost.seconds:.2f}")
    print_ratios({model: results[model] for model in options.models}, contenders)
    if options.held_out:
        print_ratios({model: results[model] for model in zoo.UNTUNED}, contenders)
    title = "Peak memory in MB, libraries and samples included."
    print_costs(title, results, contenders, lambda cost: f"{cost.megabytes:,.0f}")
    tables.hardware("onnxruntime", "nncf", "numpy", "numba")


if __name__ == "__main__":
    main()
