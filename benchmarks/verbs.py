"""Time every verb, through the command line and through Python, on small and large jobs."""

import argparse
import os
import subprocess
import sys
import tempfile
import time
import warnings
from collections.abc import Callable, Iterator
from contextlib import chdir
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import tables
import zoo

import calib
from calib.core.ranges import METHODS
from calib.io.exports import FORMATS

EXAMPLE = Path(__file__).resolve().parents[1] / "models"
COMMAND = Path(sys.executable).with_name("calib")
JOBS = (("example", 8), ("mobilenetv3", 128), ("mobilenetv3", 1280), ("vit", 32))
COMPARED = 16
MODEL, DATA, DUMP = "model.onnx", "data.npy", "stats.h5"


class Verb(NamedTuple):
    """The same work both ways, in a folder that holds MODEL and DATA. Of rows with one title, the slowest counts."""

    title: str
    command: str | None
    call: Callable[[], object]


class Idle:
    """A hook that does nothing."""

    def begin_sample(self, index: int) -> None: ...
    def tensor(self, key: calib.Key, name: str, array: Any) -> None: ...
    def end_sample(self, index: int) -> None: ...


def _through_session() -> calib.Stats:
    with calib.Recorder(MODEL) as recorder:
        session = recorder.session()
        for row in np.load(DATA, mmap_mode="r"):
            session.run(None, {session.get_inputs()[0].name: row[None]})
    return recorder.stats


def _verbs() -> Iterator[Verb]:
    yield Verb("plan", f"plan {MODEL}", lambda: calib.plan(MODEL))
    yield Verb("record", f"record {MODEL} {DATA} -o {DUMP}", lambda: calib.record(MODEL, DATA, out=DUMP))
    yield Verb("record, with a hook", None, lambda: calib.record(MODEL, DATA, hooks=[Idle()]))
    yield Verb("`Recorder.session`", None, _through_session)
    yield Verb("show", f"show {DUMP}", lambda: calib.load(DUMP).findings())
    for method in METHODS:
        yield Verb("The slowest method", f"show {DUMP} --method {method}", lambda m=method: calib.load(DUMP).ranges(m))
    for to in FORMATS:
        yield Verb("The slowest export", f"export {DUMP} --to {to} -o {to}", lambda to=to: calib.export(DUMP, to, to))
    yield Verb("report", f"report {DUMP} -o report.html", lambda: calib.report(DUMP, "report.html"))
    yield Verb("diff", f"diff {DUMP} {DUMP}", lambda: calib.diff(DUMP, DUMP))
    yield Verb("quantize", f"quantize {MODEL} {DUMP} -o int8.onnx", lambda: calib.quantize(MODEL, DUMP, "int8.onnx"))
    yield Verb(
        f"compare, on up to {COMPARED} samples",
        f"compare {MODEL} int8.onnx {DATA} --limit {COMPARED}",
        lambda: calib.compare(MODEL, "int8.onnx", DATA, limit=COMPARED),
    )


def seconds(call: Callable[[], object]) -> float:
    """The wall-clock time of one call."""
    start = time.perf_counter()
    call()
    return time.perf_counter() - start


def _command(line: str, **environment: str) -> float:
    command = [COMMAND, *line.split()]
    return seconds(lambda: subprocess.run(command, check=True, capture_output=True, env=os.environ | environment))


def _time_job(name: str, samples: int) -> dict[str, str]:
    model, arrays = EXAMPLE / "fashion.onnx", EXAMPLE / "fashion-samples.npz"
    if name != "example":
        model, arrays = zoo.model(name), zoo.sample_file(name)
    (rows,) = np.load(arrays).values()
    times: dict[str, list[tuple[float, ...]]] = {}
    with tempfile.TemporaryDirectory() as folder, chdir(folder):
        Path(MODEL).symlink_to(model)
        np.save(DATA, np.resize(rows, (samples, *rows.shape[1:])))
        for title, command, call in _verbs():
            times.setdefault(title, []).append((*([_command(command)] if command else []), seconds(call)))
        cells = {title: " / ".join(f"{each:.2f}" for each in np.max(runs, axis=0)) for title, runs in times.items()}
        if name == "example":
            first = _command(f"record {MODEL} {DATA} -o {DUMP}", NUMBA_CACHE_DIR=f"{folder}/numba")
            cells["The first record after installing"] = f"{first:.2f}"
    return cells


def main() -> None:
    argparse.ArgumentParser(description=__doc__).parse_args()
    warnings.simplefilter("ignore")
    _time_job("example", 2)  # Compiles the kernels, and does Python's imports.
    columns = [_time_job(*job) for job in JOBS]
    tables.table(
        "Seconds: the whole command / the Python call, its imports apart.",
        ["", *(f"{name}, {samples:,} samples" for name, samples in JOBS)],
        ([title, *(column.get(title, "") for column in columns)] for title in columns[0]),
    )
    tables.hardware("onnxruntime", "numpy", "numba")


if __name__ == "__main__":
    main()
