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
import onnx
import zoo
from figures import Figure, conclude
from isolation import Call, Cost, measure
from onnx import external_data_helper, helper, numpy_helper

import calib

SEARCH_SAMPLES = 16


def residual_network(layers: int, width: int, folder: Path) -> tuple[Path, Path]:
    """Write and record a model of blocks `x + Relu(x V) W`. Only one weight is ever in memory."""
    rng, nodes, weights = np.random.default_rng(0), [], []
    blocks = layers // 2
    for at in range(blocks):
        nodes += [
            helper.make_node("MatMul", [f"x{at}", f"v{at}"], [f"hidden{at}"]),
            helper.make_node("Relu", [f"hidden{at}"], [f"active{at}"]),
            helper.make_node("MatMul", [f"active{at}", f"w{at}"], [f"update{at}"]),
            helper.make_node("Add", [f"x{at}", f"update{at}"], [f"x{at + 1}"]),
        ]
        # The small updates keep the signal's size through any number of blocks.
        for name, gain in ((f"v{at}", width**-0.5), (f"w{at}", (width * blocks) ** -0.5)):
            weight = numpy_helper.from_array(rng.standard_normal((width, width), np.float32) * gain, name)
            external_data_helper.set_external_data(weight, f"{layers}x{width}.data")
            external_data_helper.save_external_data(weight, str(folder))
            weight.ClearField("raw_data")
            weights.append(onnx.TensorProto.FromString(weight.SerializeToString()))  # Clearing alone frees nothing.
    first, last = (helper.make_tensor_value_info(f"x{at}", onnx.TensorProto.FLOAT, [8, width]) for at in (0, blocks))
    graph = helper.make_graph(nodes, "residual", [first], [last], weights)
    model = folder / f"{layers}x{width}.onnx"
    onnx.save(helper.make_model(graph, opset_imports=[helper.make_opsetid("", 17)], ir_version=9), model)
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
