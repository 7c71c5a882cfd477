"""Time each reader, target, weight format and report on a small input and on one ten times as large.

Each job runs through the command line and through Python. The times are CPU seconds, which other work on the machine
disturbs little. The exit status is 1 if a job grows clearly faster than its input, or takes more memory for more data.
"""

import argparse
import gzip
import json
import resource
import subprocess
import sys
import tempfile
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import onnx
import pandas
import residual
import soundfile
import tables
from isolation import Call, measure
from onnx import numpy_helper

import calib
from calib.quant.targets import TARGETS

MOST_GROWTH = 15
"""Ten times the input may take this many times as long. The margin is for sorting, and for noise."""
MOST_MEMORY_GROWTH = 1.25
"""Ten times the samples may take this many times the memory. Batches and buffers reach their full size only in time."""
WIDTH = 16
WORDS = [f"word{number}" for number in range(50)]
RANDOM = np.random.default_rng(0)


class Command(NamedTuple):
    """A verb of calib, with its arguments and its options by their Python names."""

    verb: str
    arguments: list[Path]
    options: dict[str, Any]

    def in_python(self) -> None:
        getattr(calib, self.verb)(*self.arguments, **self.options)

    def as_call(self) -> Call:
        return self.in_python

    def on_command_line(self) -> None:
        flags = [f"--{key.replace('_', '-')}" + f"={v}" * (v is not True) for key, v in self.options.items()]
        program = [sys.executable, "-c", "from calib_cli.main import main; main()"]
        subprocess.run([*program, self.verb, *self.arguments, *flags], check=True, capture_output=True)


def _model(path: Path, graph: str, weights: dict[str, Any] | None = None) -> Path:
    model = onnx.parser.parse_model(f'<ir_version: 9, opset_import: ["" : 17]> {graph}')
    model.graph.initializer.extend(numpy_helper.from_array(array, name) for name, array in (weights or {}).items())
    onnx.save(model, path)
    return path


def _classifier(folder: Path, layers: int = 1) -> Path:
    nodes = " ".join(f"m{n} = MatMul(x{n}, w{n}) x{n + 1} = Tanh(m{n})" for n in range(layers))
    graph = f"g (float[N,{WIDTH}] x0) => (float[N,{WIDTH}] logits) {{ {nodes} logits = Identity(x{layers}) }}"
    weights = {f"w{n}": np.linalg.qr(_rows(WIDTH))[0] for n in range(layers)}
    return _model(folder / "model.onnx", graph, weights)


def _rows(count: int) -> Any:
    return RANDOM.standard_normal((count, WIDTH), np.float32)


def _recording(model: Path, data: Path, **options: Any) -> Command:
    return Command("record", [model, data], {"out": model.with_name("stats.h5"), **options})


def sound(folder: Path, files: int, seconds: int, **options: Any) -> Command:
    (folder / "sound").mkdir()
    for number in range(files):
        soundfile.write(folder / f"sound/{number}.wav", RANDOM.uniform(-1, 1, (44100 * seconds, 2)), 44100)
    model = _model(folder / "model.onnx", "g (float[N,T] x) => (float[N,T] y) { y = Tanh(x) }")
    return _recording(model, folder / "sound", sample_rate=16000, **options)


def numbers(name: str, folder: Path, size: int) -> Command:
    frame = pandas.DataFrame(_rows(size)).add_prefix("feature")
    if name.endswith(".parquet"):
        frame.to_parquet(folder / name)
    else:
        frame.to_csv(folder / name, sep=";", decimal=",", index=False)
    return _recording(_classifier(folder), folder / name)


def text(name: str, folder: Path, size: int) -> Command:
    (folder / "vocab.txt").write_text("\n".join(["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", *WORDS]))
    sentences = [" ".join(RANDOM.choice(WORDS, 20)) for _ in range(size)]
    if name.endswith(".tsv"):
        pandas.DataFrame({"sentence": sentences, "label": 1}).to_csv(folder / name, sep="\t", index=False)
    else:
        (folder / name).write_bytes(gzip.compress("\n".join(json.dumps({"text": s}) for s in sentences).encode()))
    graph = f"g (int64[N,T] input_ids) => (float[N,T,{WIDTH}] y) {{ y = Gather(table, input_ids) }}"
    model = _model(folder / "model.onnx", graph, {"table": _rows(len(WORDS) + 5)})
    return _recording(model, folder / name, tokenizer=folder / "vocab.txt")


def labels(folder: Path, size: int) -> Command:
    for number, row in enumerate(_rows(size)):
        (folder / f"classes/{number % WIDTH}").mkdir(parents=True, exist_ok=True)
        np.save(folder / f"classes/{number % WIDTH}/{number}.npy", row)
    model = _classifier(folder)
    return Command("compare", [model, model, folder / "classes"], {"max_drop": 1, "top": 0})


def report(verb: str, folder: Path, layers: int, samples: int = 8) -> Command:
    model = _classifier(folder, layers)
    data, stats, quantized, page = (folder / name for name in ("x.npy", "stats.h5", "int8.onnx", "page.html"))
    np.save(data, _rows(samples))
    calib.record(model, data, out=stats)
    if verb == "report":
        return Command(verb, [stats], {"out": page})
    if verb == "quantize":
        return Command(verb, [model, stats], {"out": quantized, "report": page})
    calib.quantize(model, stats, quantized)
    return Command(verb, [model, quantized, data], {"report": page})


def quantizing(folder: Path, layers: int, samples: int, rows: int = 32, **options: Any) -> Command:
    """From data, a network that is wide enough for every target to take its layers."""
    model = residual.write(layers, (1, rows, 128), folder, RANDOM)
    np.save(folder / "x.npy", RANDOM.standard_normal((samples, rows, 128), np.float32))
    return Command("quantize", [model, folder / "x.npy"], {"out": folder / "quantized.onnx", **options})


def _by_layers(folder: Path, layers: int, **options: Any) -> Command:
    return quantizing(folder, layers, 16, **options)


def _by_samples(folder: Path, samples: int, **options: Any) -> Command:
    """A sample has 256 KB, so to hold them all would show. A search holds as many as its budget allows."""
    return quantizing(folder, 4, samples, rows=512, memory="128M", **options)


JOBS: dict[str, tuple[Callable[[Path, int], Command], int, str]] = {
    "sound": (lambda folder, files: sound(folder, files, 1), 20, "files"),
    "sound-windows": (lambda folder, seconds: sound(folder, 1, seconds, window=1600), 20, "seconds"),
    "csv": (partial(numbers, "rows.csv"), 300, "rows"),
    "parquet": (partial(numbers, "rows.parquet"), 300, "rows"),
    "tsv-text": (partial(text, "texts.tsv"), 300, "rows"),
    "jsonl-gz": (partial(text, "texts.jsonl.gz"), 300, "lines"),
    "labels": (labels, 200, "files"),
    "dump-report": (partial(report, "report"), 20, "layers"),
    "quantize-report": (partial(report, "quantize"), 20, "layers"),
    "compare-report": (lambda folder, samples: report("compare", folder, 20, samples), 300, "samples"),
    # The blame makes a trial for each layer up to about this size, and no more from there on.
    "blame": (partial(report, "compare"), 100, "layers"),
    **{target: (partial(_by_layers, target=target), 10, "layers") for target in TARGETS},
    "search": (partial(_by_layers, search=True), 10, "layers"),
    "int4": (partial(_by_layers, weights="int4"), 10, "layers"),
    "int4-gptq": (partial(_by_layers, weights="int4", search=True), 10, "layers"),
    "quantize-samples": (_by_samples, 200, "samples"),
    "npu-samples": (partial(_by_samples, target="npu"), 200, "samples"),
    "search-samples": (partial(_by_samples, search=True), 200, "samples"),
    "int4-gptq-samples": (partial(_by_samples, weights="int4", search=True), 200, "samples"),
}
"""By name: what makes the job for an input of some size, the smaller size, and its unit."""


def _cpu_seconds(call: Callable[[], None]) -> float:
    def used() -> float:
        return sum(sum(resource.getrusage(who)[:2]) for who in (resource.RUSAGE_SELF, resource.RUSAGE_CHILDREN))

    before = used()
    call()
    return used() - before


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", nargs="+", choices=JOBS, default=list(JOBS))
    rows, missed = [], False
    for name in parser.parse_args().only:
        make, size, unit = JOBS[name]
        with tempfile.TemporaryDirectory() as first, tempfile.TemporaryDirectory() as second:
            small, large = make(Path(first), size), make(Path(second), 10 * size)
            small.in_python()  # Imports would add to the small input's time, and hide the growth.
            cells = [f"{name}, {size} {unit}"]
            for way in (Command.on_command_line, Command.in_python):
                before, after = (_cpu_seconds(partial(way, command)) for command in (small, large))
                too_steep = after > MOST_GROWTH * before
                cells += [f"{before:.2f}", f"{after:.2f}", f"{after / before:.1f}" + ", missed" * too_steep]
                missed |= too_steep
            before, after = (measure(command.as_call).megabytes for command in (small, large))
            too_steep = unit != "layers" and after > MOST_MEMORY_GROWTH * before
            cells += [f"{before:.0f}", f"{after:.0f}" + ", missed" * too_steep]
            missed |= too_steep
        rows.append(cells)
        print(*cells, sep=" | ", file=sys.stderr)
    header = ["Job", "Command line", "10 times", "Growth", "Python", "10 times", "Growth", "Peak MB", "10 times"]
    tables.table(f"CPU seconds. The growth must stay under {MOST_GROWTH}.", header, rows)
    tables.hardware("onnxruntime", "numpy")
    raise SystemExit(int(missed))


if __name__ == "__main__":
    main()
