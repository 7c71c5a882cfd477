"""Measure how the quantizer's time grows with the layers, and its memory with the model, each in a fresh process.

The exit status is 1 if a figure misses its target.
"""

import argparse
import tempfile
from collections.abc import Iterator
from functools import partial
from itertools import pairwise
from pathlib import Path
from typing import Any

import numpy as np
import residual
import zoo
from figures import Figure, conclude
from isolation import Call, Cost, measure

import calib

SEARCH_SAMPLES = 16


def residual_network(layers: int, width: int, folder: Path) -> tuple[Path, Path]:
    """Write and record a generated model."""
    rng = np.random.default_rng(0)
    model = residual.write(layers, (8, width), folder, rng)
    return model, _record(model, [{"x0": rng.standard_normal((8, width), np.float32)} for _ in range(4)], folder)


def _record(model: Path, feeds: list[zoo.Feed], folder: Path) -> Path:
    dump = folder / f"{model.stem}.h5"
    calib.record(model, feeds, out=dump)
    return dump


def _quantizing(tiny: tuple[Path, Path], model: Path, dump: Path, options: dict[str, Any]) -> Call:
    """A tiny model goes first, so that everything is imported before the clock starts."""
    folder = Path(tempfile.mkdtemp(dir=dump.parent))
    calib.quantize(*tiny, folder / "tiny.onnx")
    return partial(calib.quantize, model, dump, folder / "quantized.onnx", **options)


class Bench:
    """Quantizes in fresh processes, within one scratch folder."""

    def __init__(self, folder: Path) -> None:
        self.folder, self._tiny = folder, residual_network(2, 32, folder)
        self.imports = self.cost(*self._tiny).megabytes

    def cost(self, model: Path, dump: Path, **options: Any) -> Cost:
        return measure(partial(_quantizing, self._tiny, model, dump, options))


def many_layers(bench: Bench, counts: list[int]) -> Iterator[Figure]:
    """With integer activations, which layers this small would not get by default."""
    seconds = {n: bench.cost(*residual_network(n, 32, bench.folder), activations="uint8").seconds for n in counts}
    yield from (Figure(f"{count:,} layers", 1000 * taken, " ms") for count, taken in seconds.items())
    for few, many in pairwise(counts):
        yield Figure(f"{many:,} layers over {few:,}", seconds[many] / seconds[few], "x", 1.5 * many / few)


def from_a_dump(bench: Bench, names: list[str]) -> Iterator[Figure]:
    for name in names:
        model = zoo.model(name)
        peak = bench.cost(model, _record(model, zoo.samples(name, 2), bench.folder)).megabytes - bench.imports
        yield Figure(f"{name}: peak above the imports, over the file's size", peak / model.stat().st_size * 1e6, "x", 2)


def search(bench: Bench, name: str, megabytes: int) -> Iterator[Figure]:
    """The search may take `memory` more than quantizing from a dump may, which is twice the model's size."""
    model, samples = zoo.model(name), bench.folder / "samples"
    feeds = zoo.samples(name, SEARCH_SAMPLES)
    zoo.save_each(feeds, samples)
    peak = bench.cost(model, _record(model, feeds, bench.folder), data=samples, memory=megabytes * 10**6).megabytes
    allowed = round(2 * model.stat().st_size / 1e6) + megabytes
    yield Figure(f"{name}: the search with {megabytes} MB, above the imports", peak - bench.imports, " MB", allowed)


def four_bits(bench: Bench, gigabytes: int) -> Iterator[Figure]:
    cost = bench.cost(*residual_network(16 * gigabytes, 4096, bench.folder), weights="int4")
    yield Figure(f"{gigabytes} GiB of weights to 4 bits: the whole process", cost.megabytes, " MB", 2000)
    yield Figure("Its time", cost.seconds, " s")


def main() -> None:
    parts = ("layers", "dump", "search", "int4")
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", nargs="+", choices=parts, default=parts)
    parser.add_argument("--layers", nargs="+", type=int, default=[100, 1_000, 10_000])
    parser.add_argument("--models", nargs="+", choices=zoo.MODELS, default=["resnet50", "minilm", "distilgpt2"])
    parser.add_argument("--search-model", choices=zoo.MODELS, default="det")
    parser.add_argument("--memory", type=int, default=500, help="the search's budget in MB")
    parser.add_argument("--gigabytes", type=int, default=8, help="of the model that is quantized to 4 bits")
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        bench = Bench(Path(folder))
        measurements = {
            "layers": many_layers(bench, arguments.layers),
            "dump": from_a_dump(bench, arguments.models),
            "search": search(bench, arguments.search_model, arguments.memory),
            "int4": four_bits(bench, arguments.gigabytes),
        }
        figures = [figure for part in arguments.only for figure in measurements[part]]
    conclude("Quantizing", [Figure("The imports", bench.imports, " MB"), *figures])


if __name__ == "__main__":
    main()
