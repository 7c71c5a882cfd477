"""Accuracy on NPU targets, on ONNX Runtime's CPU and in Qualcomm's simulator; and speed in OpenVINO against NNCF.

benchmarks/run npu [--models NAME ...] [--recipes dump data uint16 uint16-data npu] [--simulate COUNT]
benchmarks/run npu --openvino [--models NAME ...]
"""

import argparse
import tempfile
from pathlib import Path
from typing import Any

import accuracy_scores
import latency
import numpy as np
import peers
import zoo

import calib

RECIPES: dict[str, dict[str, Any]] = {
    "dump": {"target": "qnn"},
    "data": {"target": "qnn", "data": True},
    "uint16": {"target": "qnn", "activations": "uint16"},
    "uint16-data": {"target": "qnn", "activations": "uint16", "data": True},
    "npu": {"target": "npu"},
}
SAMPLES = 64


def accuracy(name: str, recipes: list[str], simulated: int, folder: Path) -> None:
    """Print a row for each recipe. The simulator is slow, so it gets only the first few evaluation samples."""
    model, feeds, out = zoo.model(name), zoo.samples(name, SAMPLES), folder / "npu.onnx"
    stats = calib.record(model, feeds)
    for recipe in recipes:
        options = RECIPES[recipe] | {"data": feeds if "data" in RECIPES[recipe] else None}
        figures = {"8-bit work, %": 100 * calib.quantize(model, stats, out, **options).share_in_8_bits}
        if not simulated:
            figures |= accuracy_scores.score(name, out)
        for provider in ("cpu", "qnn") if simulated else ():
            few = zoo.samples(name, simulated, "evaluation")
            compared = calib.compare(model, out, few, providers=provider, top=0)
            figures[f"{provider}, dB"] = min(each.sqnr for each in compared.outputs.values())
        print(name, recipe, *(f"{title} {value:.4g}" for title, value in figures.items()), sep=" | ", flush=True)


def openvino(name: str, folder: Path) -> None:
    """Print each file's time over that of NNCF's, and its SQNR as OpenVINO runs it."""
    model, feeds, tests = zoo.model(name), zoo.samples(name, SAMPLES), zoo.samples(name, 16, "evaluation")
    files = {"NNCF": folder / "nncf.onnx", "calib": folder / "calib.onnx", "float": model}
    peers.PEERS["nncf"](model, feeds, files["NNCF"])
    calib.quantize(model, calib.record(model, feeds), files["calib"], target="openvino")
    ratios = latency.ratios(list(files.values()), tests, "openvino")
    runs: list[Any] = [latency.RUNTIMES["openvino"](file) for file in files.values()]
    found = [np.array([run(feed)[0] for feed in tests]) for run in runs]
    for title, ratio, outputs in zip(files, ratios, found, strict=True):
        noise = (outputs - found[-1]).var(-1).mean()
        decibels = 10 * np.log10(found[-1].var(-1).mean() / noise) if noise else np.inf
        print(f"{name} | {title} | {ratio:.2f} of NNCF's time | {decibels:.1f} dB", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--models", nargs="+", default=["mobilenetv3-small", "resnet18", "minilm"])
    parser.add_argument("--recipes", nargs="+", choices=RECIPES, default=["dump", "data", "uint16"])
    parser.add_argument("--simulate", type=int, default=0, metavar="COUNT", help="compare on so many samples instead")
    parser.add_argument("--openvino", action="store_true", help="time --target openvino instead")
    arguments = parser.parse_args()
    for name in arguments.models:
        with tempfile.TemporaryDirectory() as folder:
            if arguments.openvino:
                openvino(name, Path(folder))
            else:
                accuracy(name, arguments.recipes, arguments.simulate, Path(folder))


if __name__ == "__main__":
    main()
