"""Compare the accuracy, size and latency of calib's models with those of ONNX Runtime's and NNCF's.

Files and scores are cached, so a second run repeats only calib, and only if its source has changed.
Latency is measured anew in each run. calib's "CPU s to make" leave out the recording, except for calib-direct.
"""

import argparse
import sys
from collections.abc import Sequence
from pathlib import Path
from statistics import mean
from typing import NamedTuple

import latency
import tables
import zoo
from accuracy_results import OURS, Result, Trial, has_run, of_calib, of_float, of_peer
from catalogue import DEVELOPMENT, HELD_OUT, MODELS
from peers import PEERS


class Suite(NamedTuple):
    """The models and quantizers that answer one question."""

    models: Sequence[str]
    quantizers: Sequence[str]
    runtime: str = "onnxruntime"


INT8 = ("ort-minmax-all", "ort-minmax-weighted", "ort-percentile-weighted", "ort-dynamic", "nncf")
INT8 += ("calib", "calib-uint8", "calib-data")
SUITES = {
    "int8": Suite(list(DEVELOPMENT), INT8),
    "held-out": Suite(list(HELD_OUT)[:3], INT8),
    "int4": Suite(("smollm2", "pythia"), ("ort-int4", "nncf-int4", "calib-int4", "calib-int4-data", "calib")),
    "qnn": Suite(("mobilenetv3-small", "resnet18", "minilm"), ("calib-qnn", "calib-qnn-data", "calib-qnn-uint16")),
    "openvino": Suite(("efficientnet-b0", "resnet18"), ("nncf", "calib-openvino"), "openvino"),
}
PERCENTILE_MODELS = ("mobilenetv3-small", "resnet18", "efficientnet-b0", "resnet50", "minilm", "cls", "yolov8n")
"""On larger ones ONNX Runtime's histograms take many minutes, so they run only if `--quantizers` names them."""
DECIMALS = {"cosine": 4, "KL": 3, "text-pixel IoU": 3, "confidence error": 3, "perplexity": 2, "top-1, %": 2}


def result(trials: list[Trial], quantizer: str, skip: str | None = None) -> Result:
    """The mean over calibration subsets, with the first one's file."""
    found = [of_calib(trial, quantizer, skip) if quantizer in OURS else of_peer(trial, quantizer) for trial in trials]
    for each in found:
        if each.error:
            print(f"{quantizer} on {trials[0].name}: {each.error[:300]}", file=sys.stderr)
            return each
    return Result(found[0].file, {key: mean(each.figures[key] for each in found) for key in found[0].figures})


def report(name: str, results: dict[str, Result], runtime: str | None) -> None:
    """Print one model's table. With a `runtime`, time all of its files there."""
    results = {"float": of_float(name)} | results
    figures = {title: dict(found.figures) for title, found in results.items() if not found.error}
    if runtime:
        files, feeds = [results[title].file for title in figures], zoo.samples(name, 8, "evaluation")
        for row, ratio in zip(figures.values(), latency.ratios(files, feeds, runtime), strict=True):
            row["time / float"] = ratio
    columns = list(max(figures.values(), key=len))

    def cell(title: str, column: str) -> str:
        if title not in figures:
            return "fails" if column == columns[0] else ""
        decimals = 2 if column == "time / float" else DECIMALS.get(column.removeprefix("code "), 1)
        value = figures[title].get(column, float("inf"))
        return "" if value == float("inf") else f"{value:.{decimals}f}"

    tables.table(name, ["", *columns], ([title, *(cell(title, column) for column in columns)] for title in results))


def without_each_pass(trials: list[Trial], recipe: str, passes: Sequence[str]) -> dict[str, Result]:
    """A recipe's result, and its result with each pass switched off in turn."""
    from calib.quant.config import OPTIONAL

    skipped = {f"without {name}": result(trials, recipe, name) for name in passes or OPTIONAL}
    return {recipe: result(trials, recipe)} | skipped


def fill_cache(name: str, data: Path | None) -> None:
    zoo.model(name)
    for pool in MODELS[name].cached:
        zoo.sample_file(name, pool, data)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--suite", choices=SUITES, default="int8", help="sets the default models and quantizers")
    parser.add_argument("--models", nargs="+", choices=MODELS)
    parser.add_argument("--quantizers", nargs="+", choices=[*PEERS, *OURS])
    parser.add_argument("--without", nargs="*", metavar="PASS", help="switch off these passes in turn, or all in turn")
    parser.add_argument("--subsets", type=int, default=1, help="average over this many calibration sets")
    parser.add_argument("--cached-peers", action="store_true", help="leave out the peers that have not run yet")
    parser.add_argument("--no-latency", action="store_true")
    zoo.add_data_argument(parser)
    arguments = parser.parse_args()

    suite = SUITES[arguments.suite]
    runtime = None if arguments.no_latency else suite.runtime
    for name in arguments.models or suite.models:
        fill_cache(name, arguments.data)
        trials = [Trial(name, subset, arguments.data) for subset in range(arguments.subsets)]
        affordable = [each for each in suite.quantizers if "percentile" not in each or name in PERCENTILE_MODELS]
        quantizers = arguments.quantizers or affordable
        if arguments.cached_peers:
            quantizers = [each for each in quantizers if each in OURS or has_run(trials[-1], each)]
        if arguments.without is None:
            report(name, {each: result(trials, each) for each in quantizers}, runtime)
        else:
            for recipe in [each for each in quantizers if each in OURS]:
                report(name, without_each_pass(trials, recipe, arguments.without), runtime)
    tables.hardware("onnxruntime", "nncf", "openvino")


if __name__ == "__main__":
    main()
