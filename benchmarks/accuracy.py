"""Compare the accuracy of calib's INT8 models with that of ONNX Runtime's and NNCF's.

Models and scores stay in benchmarks/.cache/accuracy. Peers run once; calib runs again unless `--keep` is given.
`--latency` times the models that an earlier run left, and `--duration` times quantizing. Both need a quiet machine.
"""

import argparse
import json
import multiprocessing
import subprocess
import sys
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from statistics import mean, median
from typing import Any

import accuracy_scores as scores
import tables
import zoo
from accuracy_quantizers import OURS, PEERS, preprocess
from accuracy_scores import CACHE

MODELS = ("resnet50", "minilm", "det", "distilgpt2")
COMMAND = Path(sys.executable).with_name("calib")
Result = dict[str, Any]


def result(name: str, quantizer: str, subset: int, again: bool = False) -> Result:
    """The scores from one calibration subset. A peer is given `quant_pre_process` if that helps on the first."""
    if quantizer in OURS:
        return _cached(name, quantizer, subset, False, again)
    first = max((_cached(name, quantizer, 0, prepared) for prepared in (False, True)), key=_sqnr)
    return first if "error" in first else _cached(name, quantizer, subset, first["prepared"])


def _sqnr(found: Result) -> float:
    return float(found.get("sqnr", "-inf"))


def _cached(name: str, quantizer: str, subset: int, prepared: bool, again: bool = False) -> Result:
    path = CACHE / f"{name}-{quantizer}-{subset}{'-prepared' * prepared}.json"
    if again or not path.exists():
        scores.feeds(name, "calibration", subset)
        with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
            found = pool.submit(_run, name, quantizer, subset, prepared, path.with_suffix(".onnx")).result()
        path.write_text(json.dumps(found))
    return dict(json.loads(path.read_text()))


def _run(name: str, quantizer: str, subset: int, prepared: bool, out: Path) -> Result:
    model = CACHE / f"{name}-prepared.onnx" if prepared else zoo.model(name)
    try:
        if not model.exists():
            preprocess(zoo.model(name), model)
        (PEERS | OURS)[quantizer](model, scores.feeds(name, "calibration", subset), out)
        found = scores.score(name, out)
    except Exception as error:
        if quantizer in OURS:
            raise
        return {"error": f"{type(error).__name__}: {error}"}
    if subset:
        out.unlink()
    return found | {"prepared": prepared, "file": out.name}


def accuracy(names: list[str], quantizers: list[str], subsets: int, keep: bool) -> None:
    for name in names:
        rows = []
        for quantizer in quantizers:
            results = [result(name, quantizer, subset, not keep) for subset in range(subsets)]
            if any("error" in found for found in results):
                rows.append([quantizer, "fails", "", "", ""])
                continue
            sqnr, task, coverage = (mean(found[key] for found in results) for key in ("sqnr", "task", "coverage"))
            each = " / ".join(f"{found['sqnr']:.1f}" for found in results)
            rows.append([quantizer, f"{sqnr:.1f}", each, f"{task:.4g}", f"{coverage:.0%}"])
        header = ["Quantizer", "SQNR, dB", "each subset", scores.task_title(name), "weights in 8 bits"]
        tables.table(f"{name} (float: {scores.float_task(name):.4g})", header, rows)


def latency(names: list[str], subsets: int, threads: int) -> None:
    rows = []
    for name in names:
        best = max(PEERS, key=lambda peer: mean(_sqnr(result(name, peer, subset)) for subset in range(subsets)))
        files = [zoo.model(name), *(CACHE / result(name, quantizer, 0)["file"] for quantizer in (best, *OURS))]
        sessions = [scores.session(file, threads) for file in files]
        seconds: list[list[float]] = [[] for _ in sessions]
        for feed in scores.feeds(name, "evaluation"):
            for session, taken in zip(sessions, seconds, strict=True):
                session.run(None, feed)
                start = time.perf_counter()
                session.run(None, feed)
                taken.append(time.perf_counter() - start)
        plain, peer, *ours = (1000 * median(taken) for taken in seconds)
        rows.append([name, f"{plain:.1f}", f"{peer:.1f} ({best})", *(f"{ms:.1f} ({ms / peer:.2f}x)" for ms in ours)])
    tables.table(f"Milliseconds a sample, {threads} thread(s)", ["Model", "Float", "Most accurate peer", *OURS], rows)


def duration(names: list[str]) -> None:
    """Of the whole command, imports included."""
    rows = []
    for name in names:
        model, data = zoo.model(name), CACHE / f"{name}-calibration-0.npz"
        scores.feeds(name, "calibration")
        with tempfile.TemporaryDirectory() as folder:
            quantize = ["quantize", model, "stats.h5", "-o", "int8.onnx"]
            seconds = []
            for arguments in (["record", model, data, "-o", "stats.h5"], quantize, [*quantize, "--data", data]):
                start = time.perf_counter()
                subprocess.run([COMMAND, *arguments], cwd=folder, check=True, stdout=subprocess.DEVNULL)
                seconds.append(f"{time.perf_counter() - start:.1f}")
        rows.append([name, *seconds])
    tables.table(f"Seconds, with {scores.SAMPLES} samples", ["Model", "record", "quantize", "quantize --data"], rows)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--models", nargs="+", choices=zoo.MODELS, default=MODELS)
    parser.add_argument("--quantizers", nargs="+", choices=PEERS | OURS, default=list(PEERS | OURS))
    parser.add_argument("--subsets", type=int, default=3)
    parser.add_argument("--keep", action="store_true", help="reuse calib's earlier results too")
    parser.add_argument("--latency", action="store_true")
    parser.add_argument("--duration", action="store_true")
    parser.add_argument("--threads", type=int, default=1, help="for --latency")
    arguments = parser.parse_args()
    if arguments.latency:
        latency(arguments.models, arguments.subsets, arguments.threads)
    elif arguments.duration:
        duration(arguments.models)
    else:
        accuracy(arguments.models, arguments.quantizers, arguments.subsets, arguments.keep)
    tables.hardware("onnxruntime", "nncf")


if __name__ == "__main__":
    main()
