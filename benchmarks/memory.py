"""Measure the peak memory of long recordings and of very large models, each in a fresh process.

The exit status is 1 if a figure misses its target.
"""

import argparse
import sys
import tempfile
from collections.abc import Callable, Iterator
from functools import partial
from importlib import import_module
from itertools import cycle, islice
from pathlib import Path
from types import ModuleType

import numpy as np
import zoo
from figures import Figure, conclude
from isolation import Call, Cost, measure

CHAIN_SAMPLES = 4


def _cases() -> ModuleType:
    sys.path.append(str(Path(__file__).resolve().parents[1] / "tests"))
    return import_module("cases")


def _stream(samples: int, folder: Path) -> Call:
    from calib.api.record import record

    # Fresh arrays, so that holding on to a sample would show.
    feeds = islice(cycle(zoo.samples("cls", zoo.CACHED_SAMPLES)), samples)
    copies = ({name: array.copy() for name, array in feed.items()} for feed in feeds)
    return partial(record, zoo.model("cls"), copies, out=folder / "stats.h5")


def _over_2gb(folder: Path) -> Call:
    from calib.api.record import record

    return partial(record, *_cases().over_2gb(folder))


def _chain(nodes: int, shape: tuple[int, ...], folder: Path) -> Call:
    from calib.api.record import record

    path = folder / "chain.onnx"
    path.write_bytes(_cases().chain(nodes, shape).SerializeToString())
    rng = np.random.default_rng(0)
    return partial(record, path, ({"t0": rng.standard_normal(shape, np.float32)} for _ in range(CHAIN_SAMPLES)))


def _cost(prepare: Callable[..., Call], *arguments: object) -> Cost:
    with tempfile.TemporaryDirectory() as folder:
        return measure(partial(prepare, *arguments, Path(folder)))


def long_dataset(samples: int) -> Iterator[Figure]:
    """Memory must not grow with the number of samples when recording to a file."""
    zoo.model("cls")
    zoo.sample_file("cls")
    _cost(_stream, 2)  # Compiling the kernels would raise the first peak.
    short, long = _cost(_stream, 500), _cost(_stream, samples)
    yield Figure("PP-OCR cls, 500 samples", short.megabytes, " MB")
    yield Figure(f"PP-OCR cls, {samples:,} samples", long.megabytes, " MB")
    yield Figure("Growth between the two", 100 * (long.megabytes / short.megabytes - 1), "%", 15)


def large_models() -> Iterator[Figure]:
    """Large weights, large activations, and many operations."""
    _cost(_chain, 2, (1, 8))  # Compiling the kernels would add to the first time and the first peak.
    yield Figure("2.25 GiB of external weights", _cost(_over_2gb).megabytes, " MB", 700)
    yield Figure("64 operations on 64 MiB tensors", _cost(_chain, 64, (4096, 4096)).megabytes, " MB", 2000)
    short, long = _cost(_chain, 1_000, (1, 8)), _cost(_chain, 10_000, (1, 8))
    yield Figure("10,000 operations", long.megabytes, " MB", 1500)
    yield Figure("Time for 1,000 operations", 1000 * short.seconds, " ms")
    yield Figure("Time for 10,000 operations", 1000 * long.seconds, " ms")
    yield Figure("Ratio of the two", long.seconds / short.seconds, "x", 15)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", choices=("dataset", "models"), help="measure one of the two kinds")
    parser.add_argument("--samples", type=int, default=20_000, help="of the long recording")
    options = parser.parse_args()
    if options.samples < 1:
        parser.error("--samples must be at least 1")

    figures: list[Figure] = []
    if options.only != "models":
        figures += long_dataset(options.samples)
    if options.only != "dataset":
        figures += large_models()
    conclude("Recording: peak memory of the whole process, libraries included.", figures)


if __name__ == "__main__":
    main()
