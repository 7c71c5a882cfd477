"""The pass over an array that gives each channel's extremes and moments, and counts its histogram on the way.

Counting takes about a cycle for each element and leaves the vector units idle, so the rest is almost free beside it.
"""

from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from calib.core import moments
from calib.core.histogram import Floats
from calib.exec.stats import vectors
from calib.exec.stats.compiling import compiled, inlined
from calib.exec.stats.pages import count_in_lanes
from calib.exec.stats.vectors import WIDTH, Pointer, Vector, maximum, minimum, pointer, repeated, widened

TILE_ROWS = 16
"""Where channels are the last axis, sums stay in registers for so many rows."""
FIRST_HALF, SECOND_HALF = 1, 2
"""Flags for which elements of each vector a scan counts. If two scans each count half, both have idle units to use."""
u64 = np.uint64
_pool = inlined(moments.pool)


class ScanSums(NamedTuple):
    """What `scan` found in each channel. The arrays reach a vector's width beyond the last channel.

    The sums are of differences from `origins`, a value of the channel. Sums of the values themselves would lose the
    variance when the mean dwarfs the spread. They are finite only if every value was.
    """

    least: NDArray[np.float32]
    greatest: NDArray[np.float32]
    origins: NDArray[np.float32]
    totals: Floats
    squares: Floats


def make_sums(channels: int) -> ScanSums:
    """Room for so many channels."""
    singles, doubles = np.zeros((3, channels + WIDTH), np.float32), np.zeros((2, channels + WIDTH))
    return ScanSums(singles[0], singles[1], singles[2], doubles[0], doubles[1])


@inlined
def clamp(value: Any, low: Any, high: Any) -> Any:
    """NaN stays NaN."""
    value = low if value < low else value
    return high if value > high else value


@inlined
def _added(state: Any, values: Vector, origins: Vector, bounds: Any) -> Any:
    """The vectors (least, greatest, totals, squares) with `values` taken in, clamped to the vectors `bounds`."""
    values = minimum(bounds[1], maximum(bounds[0], values))
    differences = widened(values) - widened(origins)
    least, greatest, totals, squares = state
    return minimum(values, least), maximum(values, greatest), totals + differences, squares + differences * differences


@inlined
def _count(lanes: Pointer, halves: Pointer, at: int, counting: int) -> None:
    if counting & FIRST_HALF:
        count_in_lanes(lanes, halves, at, WIDTH // 2)
    if counting & SECOND_HALF:
        count_in_lanes(lanes, halves, at + WIDTH // 2, WIDTH // 2)


@inlined
def _scan_runs(
    data: int, size: int, channels: int, run: int, bounds: Any, lanes: Pointer, counting: int, sums: ScanSums
) -> None:
    """Each channel comes in runs of consecutive elements, as in an image with its channels first."""
    singles, halves, zeros = pointer(data, np.float32), pointer(data, np.uint16), repeated(0.0)
    whole = run - run % WIDTH
    for first in range(0, size, channels * run):
        for channel in range(channels):
            start, origins = first + channel * run, repeated(sums.origins[channel])
            state = repeated(sums.least[channel]), repeated(sums.greatest[channel]), zeros, zeros
            at = start
            while at < start + whole:
                state = _added(state, vectors.load(singles, at), origins, bounds)
                _count(lanes, halves, at, counting)
                at += WIDTH
            if whole < run:
                # Filling the vector with the origin changes neither the extremes nor the sums.
                state = _added(state, vectors.load_some(singles, at, run - whole, origins), origins, bounds)
                if counting & FIRST_HALF:
                    count_in_lanes(lanes, halves, at, run - whole)
            sums.least[channel], sums.greatest[channel] = vectors.min_of(state[0]), vectors.max_of(state[1])
            sums.totals[channel] += vectors.sum_of(state[2])
            sums.squares[channel] += vectors.sum_of(state[3])


@inlined
def _scan_rows(data: int, size: int, channels: int, bounds: Any, lanes: Pointer, counting: int, sums: ScanSums) -> None:
    """Channels are the last axis, so a vector holds neighbouring channels."""
    singles, halves = pointer(data, np.float32), pointer(data, np.uint16)
    least, greatest = pointer(sums.least.ctypes.data, np.float32), pointer(sums.greatest.ctypes.data, np.float32)
    totals, squares = pointer(sums.totals.ctypes.data, np.float64), pointer(sums.squares.ctypes.data, np.float64)
    for top in range(0, size, TILE_ROWS * channels):
        bottom = top + TILE_ROWS * channels if top + TILE_ROWS * channels < size else size
        for first in range(0, channels, WIDTH):
            origins = vectors.load(pointer(sums.origins.ctypes.data, np.float32), first)
            state = (
                vectors.load(least, first),
                vectors.load(greatest, first),
                vectors.load(totals, first),
                vectors.load(squares, first),
            )
            at, left = top + first, channels - first
            while at < bottom:
                if left >= WIDTH:
                    state = _added(state, vectors.load(singles, at), origins, bounds)
                    _count(lanes, halves, at, counting)
                else:
                    state = _added(state, vectors.load_some(singles, at, left, origins), origins, bounds)
                    if counting & FIRST_HALF:
                        count_in_lanes(lanes, halves, at, left)
                at += channels
            vectors.store(least, first, state[0])
            vectors.store(greatest, first, state[1])
            vectors.store(totals, first, state[2])
            vectors.store(squares, first, state[3])


@inlined
def scan(
    data: int,
    size: int,
    channels: int,
    run: int,
    low: float,
    high: float,
    lanes: Pointer,
    counting: int,
    sums: ScanSums,
) -> None:
    """Fill `sums` from the float32 at the address `data`, clamped to [low, high], and count them unclamped.

    Each channel has `run` consecutive elements at a time. A vector that is not full belongs to `FIRST_HALF`.
    """
    singles = pointer(data, np.float32)
    for channel in range(channels):
        origin = clamp(singles[channel * run], np.float32(low), np.float32(high))
        sums.origins[channel] = sums.least[channel] = sums.greatest[channel] = origin
        sums.totals[channel] = sums.squares[channel] = 0.0
    bounds = repeated(np.float32(low)), repeated(np.float32(high))
    if run == 1 and channels > 1:
        _scan_rows(data, size, channels, bounds, lanes, counting, sums)
    else:
        _scan_runs(data, size, channels, run if channels > 1 else size, bounds, lanes, counting, sums)


@inlined
def widen_slot(extremes: Floats, slot: Any, least: float, greatest: float) -> None:
    """Take values into the (2, slots) extremes. Adding 0 turns -0 into +0."""
    below, above = extremes[0, slot], extremes[1, slot]
    extremes[0, slot] = least + 0.0 if least < below else below
    extremes[1, slot] = greatest + 0.0 if greatest > above else above


@inlined
def pool_slot(held: Floats, slot: Any, count: float, mean: float, variance: float) -> None:
    """Take values into the (3, slots) moments."""
    held[0, slot], held[1, slot], held[2, slot] = _pool(
        held[0, slot], held[1, slot], held[2, slot], count, mean, variance
    )


@inlined
def add_sums(sums: ScanSums, channels: int, count: float, extremes: Floats, held: Floats, first_slot: int) -> None:
    """Take what `scan` found, of `count` values in each channel, into consecutive slots."""
    for c in range(u64(channels)):
        widen_slot(extremes, u64(first_slot) + c, np.float64(sums.least[c]), np.float64(sums.greatest[c]))
    for c in range(u64(channels)):
        shift = sums.totals[c] / count
        variance = clamp(sums.squares[c] / count - shift * shift, 0.0, np.inf)
        pool_slot(held, u64(first_slot) + c, count, sums.origins[c] + shift, variance)


@compiled
def move_moments(links: NDArray[np.int64], slots: Floats, channels: Floats) -> None:
    """Pool the (3, slots) moments of one sample into the (3, channels) of all tensors, and leave zeros."""
    for link in range(len(links)):
        first_slot, first_channel = u64(links[link, 0]), u64(links[link, 1])
        for i in range(u64(links[link, 2])):
            slot = first_slot + i
            pool_slot(channels, first_channel + i, slots[0, slot], slots[1, slot], slots[2, slot])
    for moment in range(3):
        for column in range(u64(slots.shape[1])):
            slots[moment, column] = 0.0
