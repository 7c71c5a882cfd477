"""Running counts, histograms and per-channel ranges, in the form that the kernel updates."""

import threading
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from calib.core import histogram
from calib.core.histogram import Floats, Histogram
from calib.exec.plan.layout import Layout, TapView
from calib.exec.stats import kernel
from calib.exec.stats.kernel import PAGE, PAGES

# The kernel numbers bins by their bits. Ranks sort as the values do.
_ALL_BINS = histogram.from_ranks(np.arange(1 << 16, dtype=np.uint16)).reshape(PAGES, PAGE)
_PAGE_ORDER = _ALL_BINS[:, 0] // PAGE
_NEGATIVE_ZERO, _ZERO = 0x7FFF, 0x8000
_FINITE = np.array([0x0080, 0xFF80])
_LARGEST = float(np.finfo(np.float32).max)
_NO_EXTREMES = np.array([[np.inf], [-np.inf]])


class SampleTally(NamedTuple):
    """What the kernel keeps apart for each sample."""

    extremes: Floats
    """(tensors, 3): min, max and unmasked min."""
    first_nonfinite: NDArray[np.int64]
    """One element: the first row that was not finite, or -1."""
    moments: Floats
    """(3, slots): count, mean and variance. Their rounding depends on the order in which samples are pooled."""


class _Scratch(threading.local):
    def __init__(self) -> None:
        self.lanes = np.zeros(PAGES * PAGE * kernel.LANES, np.uint32)
        self.keys = np.empty((2, 4096), np.int32)
        self.sums = np.empty((3, 4096), np.float64)


_scratch = _Scratch()


class Tally:
    """What any number of samples added up to. One thread uses it at a time."""

    def __init__(self, layout: Layout) -> None:
        self.layout = layout
        self.counts = np.zeros((len(layout.rows), 3), np.uint64)
        self._extremes = np.repeat(_NO_EXTREMES, layout.slots, axis=1)
        self._table = np.zeros(layout.taps * PAGES * layout.binned, np.uint32)
        self._owners = np.zeros(1, np.int64)
        self._pool = np.zeros(PAGE, np.uint64)

    def add(self, taps: NDArray[np.int64], arrays: Sequence[Any], wide: bool, sample: SampleTally) -> None:
        """Count one array for each tap. They must be C-contiguous, and float64 if `wide` or else float32."""
        layout, done = self.layout, 0
        objects = np.fromiter(map(id, arrays), np.int64, len(taps))
        while True:
            done = kernel.reduce(
                *(objects, taps, done, id(np.ndarray), wide, layout.binned),
                *(layout.first_view, layout.views, layout.view_bounds),
                *(layout.first_scan, layout.scans, layout.scan_bounds),
                *(sample.extremes, sample.first_nonfinite, self.counts, self._extremes, sample.moments),
                *(self._table, self._owners, self._pool, _scratch.lanes, _scratch.keys, _scratch.sums),
            )
            if done == len(taps):
                return
            self._reserve(PAGES)

    def absorb(self, other: "Tally") -> None:
        """Take over another tally's contents, which leaves it empty and ready for use."""
        self.counts += other.counts
        np.minimum(self._extremes[0], other._extremes[0], out=self._extremes[0])
        np.maximum(self._extremes[1], other._extremes[1], out=self._extremes[1])
        other.counts.fill(0)
        other._extremes[:] = _NO_EXTREMES
        if self.layout.binned:
            self._reserve(int(other._owners[0]))
            kernel.move_pages(other._owners, other._pool, self._table, self._owners, self._pool)

    def channel_ranges(self) -> Floats:
        """(channels, 2) for the channels of all tensors: min and max, NaN where there was no value."""
        ranges = np.full((2, self.layout.channel_starts[-1]), np.nan)
        seen = np.where(np.isfinite(self._extremes), self._extremes, np.nan)
        for slot, channel, count in self.layout.links.tolist():
            (lows, highs), part = ranges[:, channel : channel + count], seen[:, slot : slot + count]
            np.fmin(lows, part[0], out=lows)
            np.fmax(highs, part[1], out=highs)
        return np.ascontiguousarray(ranges.T)

    def histogram(self, row: int) -> Histogram:
        """Of one tensor's finite values."""
        if not self.layout.binned or not self.counts[row, 0]:
            return histogram.EMPTY
        parts = [self._clamped(view) for view in self.layout.rows[row].views]
        return parts[0] if len(parts) == 1 else histogram.add(parts)

    def _clamped(self, view: TapView) -> Histogram:
        pages = self._table[view.tap * PAGES : (view.tap + 1) * PAGES][_PAGE_ORDER]
        used = np.flatnonzero(pages)
        counts = self._pool.reshape(-1, PAGE)[pages[used]]
        negative = np.searchsorted(used, PAGES // 2)
        counts[:negative] = counts[:negative, ::-1]
        filled = np.flatnonzero(counts)
        ranks = used[filled // PAGE] * PAGE + filled % PAGE
        if view.low > -np.inf:
            np.maximum(ranks, _rank(view.low), out=ranks)
        if view.high < np.inf:
            np.minimum(ranks, _rank(view.high), out=ranks)
        ranks[ranks == _NEGATIVE_ZERO] = _ZERO
        start, stop = np.searchsorted(ranks, _FINITE)
        if start == stop:
            return histogram.EMPTY
        ranks, kept = ranks[start:stop], counts.reshape(-1)[filled[start:stop]]
        distinct = np.flatnonzero(np.concatenate([[True], ranks[1:] != ranks[:-1]]))
        if len(distinct) < len(ranks):
            ranks, kept = ranks[distinct], np.add.reduceat(kept, distinct)
        return Histogram(_ALL_BINS.reshape(-1)[ranks], kept)

    def _reserve(self, pages: int) -> None:
        used = int(self._owners[0]) + 1
        if used + pages >= len(self._owners):
            # Pages that are never written take no memory.
            size = max(2 * (used + pages), 32 * self.layout.taps)
            owners, pool = np.zeros(size, np.int64), np.zeros(size * PAGE, np.uint64)
            owners[:used], pool[: used * PAGE] = self._owners[:used], self._pool[: used * PAGE]
            self._owners, self._pool = owners, pool


def _rank(bound: float) -> int:
    saturated = np.float32(min(max(bound, -_LARGEST), _LARGEST) if np.isfinite(bound) else bound)
    return int(histogram.to_ranks(np.array(saturated.view(np.uint32) >> 16, np.uint16)))
