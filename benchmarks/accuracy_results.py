"""Quantize one model in one way and score it, keeping the file and the scores in benchmarks/.cache/accuracy.

A peer runs once. calib runs once for each state of its source code, in a folder of its own.
"""

import hashlib
import json
import multiprocessing
import sys
import time
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from contextlib import redirect_stdout
from functools import cache, partial
from pathlib import Path
from typing import Any, NamedTuple

import zoo
from accuracy_scores import CACHE, score
from accuracy_work import share_in_8_bits
from catalogue import MODELS
from labelled import Feed
from peers import PEERS, preprocess

PUBLISHED = ("minilm", "det", "cls", "yolov8n")
"""Files from older exporters, on which a peer also tries `quant_pre_process`. Our own exports are already folded."""


class Recipe(NamedTuple):
    """One way to call `calib.quantize`."""

    options: dict[str, Any]
    given: str = "dump"
    """`dump`, `dump and data`, or `data` for the one-command way."""


OURS = {
    "calib": Recipe({}),
    "calib-data": Recipe({}, "dump and data"),
    "calib-direct": Recipe({}, "data"),
    "calib-uint8": Recipe({"activations": "uint8"}),
    "calib-uint8-data": Recipe({"activations": "uint8"}, "dump and data"),
    "calib-int4": Recipe({"weights": "int4"}),
    "calib-int4-data": Recipe({"weights": "int4"}, "dump and data"),
    "calib-qnn": Recipe({"target": "qnn"}),
    "calib-qnn-data": Recipe({"target": "qnn"}, "dump and data"),
    "calib-qnn-uint16": Recipe({"target": "qnn", "activations": "uint16"}),
    "calib-openvino": Recipe({"target": "openvino"}),
}


class Trial(NamedTuple):
    """A model, and which of its disjoint calibration subsets to use."""

    name: str
    subset: int = 0
    data: Path | None = None

    def feeds(self) -> list[Feed]:
        count = MODELS[self.name].calibrate_on
        return zoo.samples(self.name, count * (self.subset + 1), data=self.data)[-count:]


class Result(NamedTuple):
    """A quantized file with its figures, or why there is none."""

    file: Path
    figures: dict[str, float]
    error: str | None = None


def of_float(name: str) -> Result:
    """The task's figures for the original."""
    file = zoo.model(name)
    path = zoo.cached(CACHE / f"{name}-float.json", lambda out: out.write_text(json.dumps(score(name, file))))
    return Result(file, json.loads(path.read_text()) | {"MB": file.stat().st_size / 1e6})


def of_peer(trial: Trial, peer: str) -> Result:
    """With or without `quant_pre_process`, whichever gives the higher SQNR."""
    found = []
    for prepared in (False, True) if trial.name in PUBLISHED else (False,):
        file = _peer_file(trial, peer, prepared)
        found.append(_kept(file, partial(_in_fresh_process, partial(_run_peer, trial, peer, prepared, file))))
    return max(found, key=lambda result: result.figures.get("SQNR, dB", float("-inf")))


def has_run(trial: Trial, peer: str) -> bool:
    """Whether a peer's result is in the cache."""
    return _peer_file(trial, peer, trial.name in PUBLISHED).with_suffix(".json").exists()


def _peer_file(trial: Trial, peer: str, prepared: bool) -> Path:
    return CACHE / f"{trial.name}-{trial.subset}-{peer}{'-prepared' * prepared}.onnx"


def of_calib(trial: Trial, recipe: str, skip: str | None = None) -> Result:
    """`skip` names a pass to switch off. A refusal is a result, and any other error is raised."""
    import calib

    folder = CACHE / _source_digest(Path(calib.__file__).parent)
    file = folder / f"{trial.name}-{trial.subset}-{recipe}{f'-no-{skip}' if skip else ''}.onnx"

    def run() -> dict[str, Any]:
        model, feeds, (options, given) = zoo.model(trial.name), trial.feeds(), OURS[recipe]
        dump = folder / f"{trial.name}-{trial.subset}.h5"
        source = feeds if given == "data" else zoo.cached(dump, lambda out: calib.record(model, feeds, out=out))
        options = options | ({"data": feeds} if given == "dump and data" else {}) | ({"skip": [skip]} if skip else {})
        file.unlink(missing_ok=True)
        try:
            return _measured(trial.name, partial(calib.quantize, model, source, file, **options), file)
        except calib.CalibError as error:
            return {"error": str(error)}

    return _kept(file, run)


def _run_peer(trial: Trial, peer: str, prepared: bool, file: Path) -> dict[str, Any]:
    model, feeds = zoo.model(trial.name), trial.feeds()
    try:
        if prepared:
            model = zoo.cached(CACHE / f"{trial.name}-prepared.onnx", partial(preprocess, model))
        with redirect_stdout(sys.stderr):  # Keeps their progress out of the tables.
            return _measured(trial.name, partial(PEERS[peer], model, feeds, file), file)
    except Exception as error:
        return {"error": f"{type(error).__name__}: {error}"}


def _measured(name: str, quantize: Callable[[], object], file: Path) -> dict[str, Any]:
    start = time.process_time()
    quantize()
    seconds = time.process_time() - start
    return score(name, file) | {
        "8-bit work, %": 100 * share_in_8_bits(file, zoo.samples(name, 1)[0]),
        "MB": sum(path.stat().st_size for path in file.parent.glob(f"{file.name}*")) / 1e6,
        "CPU s to make": seconds,
    }


def _kept(file: Path, run: Callable[[], dict[str, Any]]) -> Result:
    found = json.loads(zoo.cached(file.with_suffix(".json"), lambda out: out.write_text(json.dumps(run()))).read_text())
    return Result(file, {}, found["error"]) if "error" in found else Result(file, found)


def _in_fresh_process(call: Callable[[], dict[str, Any]]) -> dict[str, Any]:
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        return pool.submit(call).result()


@cache
def _source_digest(package: Path) -> str:
    return hashlib.sha256(b"".join(path.read_bytes() for path in sorted(package.rglob("*.py")))).hexdigest()[:12]
