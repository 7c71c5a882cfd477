"""Measure the parts of a recording that more workers cannot share, and project its speed-up on many cores.

Two things run one at a time: Python code, under the GIL, and the thread that draws samples and commits results.
Each is given as a share of the CPU time of a steady run, so neither needs many cores or an idle machine. A share s
caps the speed-up at 1 / s. The cap ignores set-up, memory bandwidth and the cost of handing the GIL over.
"""

import argparse
import ctypes
import hashlib
import signal
import time
from collections.abc import Callable, Iterator
from itertools import cycle, takewhile
from statistics import median
from typing import Any, NamedTuple

import numba
import numpy as np
import tables
import zoo

import calib
from calib.exec.stats.vectors import pointer

WORKERS = 16
WARM_UP_SAMPLES = 32


class SerialShares(NamedTuple):
    """Of the CPU time of all threads."""

    gil: float
    committing: float


class GilSampler:
    """At each tick of CPU time, a signal asks the running thread whether it holds the GIL."""

    def __init__(self) -> None:
        self._ticks = np.zeros(2, np.int64)
        address, holds_gil = (
            self._ticks.ctypes.data,
            ctypes.CFUNCTYPE(ctypes.c_int)(("PyGILState_Check", ctypes.pythonapi)),
        )

        @numba.cfunc("void(int32)")  # type: ignore[untyped-decorator]
        def count(number: int) -> None:
            pointer(address, np.int64)[holds_gil()] += 1

        # Python's own handlers run later, and always under the GIL.
        self._handler = count
        ctypes.CDLL(None).signal(signal.SIGPROF, ctypes.c_void_p(count.address))

    def start(self) -> None:
        self._ticks[:] = 0
        signal.setitimer(signal.ITIMER_PROF, 0.001, 0.001)

    def stop(self) -> float:
        """The share of ticks since `start` at which the GIL was held."""
        signal.setitimer(signal.ITIMER_PROF, 0)
        return float(self._ticks[1] / self._ticks.sum())


def check(sampler: GilSampler) -> None:
    """Try the sampler on work that always holds the GIL, and on work that never does."""
    data = bytes(1 << 24)
    works: dict[int, Callable[[], object]] = {1: lambda: sum(range(10**6)), 0: lambda: hashlib.sha256(data)}
    for expected, work in works.items():
        sampler.start()
        end = time.process_time() + 0.3
        while time.process_time() < end:
            work()
        if abs((share := sampler.stop()) - expected) > 0.05:
            raise SystemExit(f"the sampler does not work here: it found a share of {share:.2f}, not {expected}")


def measure(sampler: GilSampler, model: str, minmax_only: bool, seconds: float) -> SerialShares:
    """Record on two workers, and measure from the end of the warm-up until `seconds` of CPU time later."""
    feeds, found = zoo.samples(model, 16), []
    started: list[float] = []

    def progress(done: int, total: int | None) -> None:
        if done >= WARM_UP_SAMPLES and not started:
            started.extend([time.process_time(), time.thread_time()])
            sampler.start()
        elif started and not found and (spent := time.process_time() - started[0]) > seconds:
            found.append(SerialShares(sampler.stop(), (time.thread_time() - started[1]) / spent))

    samples: Iterator[Any] = takewhile(lambda _: not found, cycle(feeds))
    calib.record(zoo.model(model), samples, workers=2, minmax_only=minmax_only, progress=progress)
    return found[0]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--models", nargs="+", choices=zoo.MODELS, default=["cls", "minilm", "resnet50"])
    parser.add_argument("--seconds", type=float, default=3, help="of CPU time for each run")
    parser.add_argument("--repeats", type=int, default=3)
    options = parser.parse_args()
    sampler, rows = GilSampler(), []
    check(sampler)
    for model in options.models:
        for minmax_only in (False, True):
            runs = [measure(sampler, model, minmax_only, options.seconds) for _ in range(options.repeats)]
            shares = [median(column) for column in zip(*runs, strict=True)]
            cap = 1 / max(*shares, 1 / WORKERS)
            rows.append(
                [model + " `--minmax-only`" * minmax_only, *(f"{share:.1%}" for share in shares), f"{cap:.1f}x"]
            )
    columns = ["Model", "Under the GIL", "On the committing thread", f"Projected for {WORKERS} workers, at most"]
    tables.table(f"Shares of CPU time: medians of {options.repeats} runs.", columns, rows)
    tables.hardware("onnxruntime", "numpy", "numba")


if __name__ == "__main__":
    main()
