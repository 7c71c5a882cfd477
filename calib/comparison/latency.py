"""Time two models against each other, steadily even on a busy machine."""

import time
from collections.abc import Callable, Sequence
from functools import partial

import numpy as np

from calib.core.dataset import Feed
from calib.exec.run.whole import WholeModel

Call = Callable[[], object]

_LEAST_ROUNDS = 3
_MOST_ROUNDS = 300


def measure(a: WholeModel, b: WholeModel, feeds: Sequence[Feed], seconds: float = 0.5) -> tuple[float, float]:
    """The seconds that each of two models on the CPU takes for a sample. `feeds` have every input."""
    return race([(partial(a.run, feed), partial(b.run, feed)) for feed in feeds], seconds)


def race(pairs: Sequence[tuple[Call, Call]], seconds: float, on_cpu: bool = True) -> tuple[float, float]:
    """The mean over `pairs` of the best time of each side, in about `seconds`, or three rounds of the first pair.

    Other work can only add time, so the best of several runs is the steadiest figure. The sides take turns, so that
    both meet the same conditions.
    """
    best = []
    started = time.perf_counter()
    for done, pair in enumerate(pairs, 1):
        times: list[list[float]] = []
        while len(times) < _LEAST_ROUNDS or (
            len(times) < _MOST_ROUNDS and time.perf_counter() - started < seconds * done / len(pairs)
        ):
            times.append([timed(call, on_cpu) for call in pair])
        best.append(np.min(times, axis=0))
        if time.perf_counter() - started >= seconds:
            break
    first, second = np.mean(best, axis=0).tolist()
    return first, second


def timed(call: Call, on_cpu: bool = True) -> float:
    """The seconds that a call takes. On the CPU, time spent waiting for a processor is left out where that shows."""
    wall, cpu = time.perf_counter(), time.process_time()
    call()
    cpu, wall = time.process_time() - cpu, time.perf_counter() - wall
    # Windows counts processor time in steps of 16 ms.
    fine_clock = time.get_clock_info("process_time").implementation.startswith("clock_gettime")
    return min(wall, cpu) if on_cpu and fine_clock else wall
