"""Time two models against each other, steadily even on a busy machine."""

import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from calib.core.dataset import Feed

Call = Callable[[], Any]

_LEAST_ROUNDS = 3
_MOST_ROUNDS = 300
_MOST_SHAPES = 32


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
            times.append([timed(call, on_cpu)[0] for call in pair])
        best.append(np.min(times, axis=0))
        if time.perf_counter() - started >= seconds:
            break
    first, second = np.mean(best, axis=0).tolist()
    return first, second


@dataclass
class _ShapeTimes:
    calls: tuple[Call, Call]
    best: list[float]
    samples: int = 1


class Stopwatch:
    """Times two models on samples that they run anyway. For each shape of input, it keeps their best times."""

    def __init__(self, on_cpu: bool) -> None:
        self._on_cpu = on_cpu
        self._shapes: dict[tuple[Any, ...], _ShapeTimes] = {}

    def run(self, feed: Feed, calls: tuple[Call, Call]) -> tuple[Any, Any]:
        """Make both calls, which run `feed`, and give their results."""
        (first, a), (second, b) = (timed(call, self._on_cpu) for call in calls)
        if known := self._shapes.get(_shapes(feed)):
            known.best, known.samples = [min(known.best[0], first), min(known.best[1], second)], known.samples + 1
        elif len(self._shapes) < _MOST_SHAPES:
            self._shapes[_shapes(feed)] = _ShapeTimes(calls, [first, second])
        return a, b

    def best(self, feed: Feed) -> list[float]:
        """Each model's best time so far for samples of this one's shape."""
        return self._shapes[_shapes(feed)].best

    def result(self, seconds: float) -> list[float]:
        """Each model's mean time for a sample, after repeating as many samples as fit into `seconds`."""
        deadline, shapes = time.perf_counter() + seconds, list(self._shapes.values())
        for turn in range(_MOST_ROUNDS):
            known = shapes[turn % len(shapes)]
            # A session's first run sets up its memory, so it is never the only one to count.
            if time.perf_counter() + sum(known.best) > deadline and (turn or known.samples > 1):
                break
            times = [timed(call, self._on_cpu)[0] for call in known.calls]
            known.best = np.minimum(known.best, times).tolist()
        return list(np.average([each.best for each in shapes], 0, [each.samples for each in shapes]).tolist())


def _shapes(feed: Feed) -> tuple[Any, ...]:
    return tuple(getattr(value, "shape", None) for value in feed.values())


def timed(call: Call, on_cpu: bool = True) -> tuple[float, Any]:
    """A call's seconds and its result. On the CPU, time spent waiting for a processor is left out where that shows."""
    wall, cpu = time.perf_counter(), time.process_time()
    result = call()
    cpu, wall = time.process_time() - cpu, time.perf_counter() - wall
    # Windows counts processor time in steps of 16 ms.
    fine_clock = time.get_clock_info("process_time").implementation.startswith("clock_gettime")
    return min(wall, cpu) if on_cpu and fine_clock else wall, result
