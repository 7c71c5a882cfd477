"""Time a call in a process of its own, so that no cache is warm and the peak memory is that call's alone."""

import multiprocessing
import resource
import sys
import time
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import NamedTuple

Call = Callable[[], object]


class Cost(NamedTuple):
    """What one call took."""

    seconds: float
    megabytes: float
    """The peak resident memory of the whole process, with its libraries and its samples."""


def measure(prepare: Callable[[], Call]) -> Cost:
    """In a fresh process, run `prepare` off the clock and then time the call that it returns.

    `prepare` must be picklable. Its errors and the call's are raised here, as is the death of the process.
    """
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        return pool.submit(_measure_here, prepare).result()


def _measure_here(prepare: Callable[[], Call]) -> Cost:
    call = prepare()
    start = time.perf_counter()
    call()
    return Cost(time.perf_counter() - start, _peak_bytes() / 1e6)


def _peak_bytes() -> int:
    if sys.platform == "linux":
        # Linux's ru_maxrss starts from the parent's peak.
        return int(Path("/proc/self/status").read_text().partition("VmHWM:")[2].split()[0]) * 1024
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
