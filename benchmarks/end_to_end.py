"""Time the way from samples to an INT8 file against NNCF's, and `compare` against plain inference of both models.

Each time is a whole call in a fresh process, after the same call on the example model has done the imports.
Contenders take turns. It needs a quiet machine.
"""

import argparse
import sys
import tempfile
from collections.abc import Callable, Sequence
from contextlib import redirect_stdout
from functools import partial
from pathlib import Path
from statistics import geometric_mean, median
from typing import NamedTuple

import numpy as np
import onnxruntime
import tables
import zoo
from isolation import Call, measure
from labelled import Feed
from peers import PEERS

EXAMPLE = Path(__file__).resolve().parents[1] / "models"


def _nncf(model: Path, feeds: list[Feed], out: Path) -> None:
    with redirect_stdout(sys.stderr):
        PEERS["nncf-defaults"](model, feeds, out)


def _calib(model: Path, feeds: list[Feed], out: Path, **options: bool) -> None:
    import calib

    calib.quantize(model, feeds, out, **options)


def _inference(model: Path, feeds: list[Feed], quantized: Path) -> None:
    for file in (model, quantized):
        session = onnxruntime.InferenceSession(file, providers=["CPUExecutionProvider"])
        for feed in feeds:
            session.run(None, feed)


def _compare(model: Path, feeds: list[Feed], quantized: Path) -> None:
    import calib

    calib.compare(model, quantized, feeds, top=0)


Work = Callable[[Path, list[Feed], Path], None]
WRITERS: dict[str, Work] = {"NNCF": _nncf, "quantize": _calib, "quantize --search": partial(_calib, search=True)}
READERS: dict[str, Work] = {"inference": _inference, "compare --top 0": _compare}
"""These take the file that `quantize` wrote."""


class Ratio(NamedTuple):
    """One contender's time over another's."""

    slower: str
    faster: str
    target: str


RATIOS = {
    "quantize": Ratio("NNCF", "quantize", "at least 6"),
    "search": Ratio("NNCF", "quantize --search", "at least 1"),
    "compare": Ratio("compare --top 0", "inference", "at most 1.2"),
}


def _prepare(contender: str, name: str, samples: int, folder: Path) -> Call:
    work, writer = (WRITERS | READERS)[contender], contender if contender in WRITERS else "quantize"
    example = [{"image": row[None]} for row in np.load(EXAMPLE / "fashion-samples.npz")["image"][:16]]
    work(EXAMPLE / "fashion.onnx", example, folder / f"{writer}-example.onnx")
    return partial(work, zoo.model(name), zoo.samples(name, samples), folder / f"{writer}.onnx")


def medians(name: str, contenders: list[str], samples: int, runs: int) -> dict[str, float]:
    """Each contender's median seconds on one model."""
    zoo.model(name).read_bytes()  # Fills the page cache, or the first contender would pay for the disk.
    seconds: dict[str, list[float]] = {contender: [] for contender in contenders}
    for _ in range(runs):
        with tempfile.TemporaryDirectory() as folder:
            for contender, taken in seconds.items():
                taken.append(measure(partial(_prepare, contender, name, samples, Path(folder))).seconds)
    return {contender: median(taken) for contender, taken in seconds.items()}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--models", nargs="+", choices=zoo.MODELS, default=["resnet50", "minilm"])
    parser.add_argument("--only", nargs="+", choices=RATIOS, default=list(RATIOS))
    parser.add_argument("--samples", type=int, default=64)
    parser.add_argument("--runs", type=int, default=3)
    parser.add_argument("--held-out", action="store_true", help=f"then {' and '.join(zoo.UNTUNED)}, in a second table")
    zoo.add_data_argument(parser)
    arguments = parser.parse_args()
    _report(arguments.models, arguments)
    if arguments.held_out:
        _report(zoo.UNTUNED, arguments)
    tables.hardware("onnxruntime", "nncf")


def _report(models: Sequence[str], arguments: argparse.Namespace) -> None:
    ratios = [RATIOS[each] for each in arguments.only]
    needed = {"quantize", *(contender for ratio in ratios for contender in (ratio.slower, ratio.faster))}
    contenders = [contender for contender in WRITERS | READERS if contender in needed]
    for name in models:
        zoo.sample_file(name, data=arguments.data)
    columns = [medians(name, contenders, arguments.samples, arguments.runs) for name in models]

    rows = [[f"{each}, s", *(f"{column[each]:.2f}" for column in columns), "", ""] for each in contenders]
    for slower, faster, target in ratios:
        each = [column[slower] / column[faster] for column in columns]
        rows.append([f"{slower} / {faster}", *(f"{ratio:.2f}x" for ratio in (*each, geometric_mean(each))), target])
    title = f"{arguments.samples} samples, the median of {arguments.runs} runs"
    tables.table(title, ["", *models, "Geometric mean", "Target"], rows)


if __name__ == "__main__":
    main()
