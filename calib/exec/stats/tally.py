"""Running counts, histograms and per-channel ranges, in the form that the kernel updates."""

import threading
from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from calib.core import histogram
from calib.core.histogram import Floats, Histogram
from calib.exec.plan.layout import Layout, Source
from calib.exec.stats import kernel
from calib.exec.stats.kernel import PAGE, PAGES

# The kernel numbers bins by their bits. Ranks sort as the values do.
_ALL_BINS = histogram.from_ranks(np.arange(1 << 16, dtype=np.uint16)).reshape(PAGES, PAGE)
_PAGE_ORDER = _ALL_BINS[:, 0] // PAGE
_NEGATIVE_ZERO, _ZERO = 0x7FFF, 0x8000
_FINITE = np.array([0x0080, 0xFF80])
_LARGEST = float(np.finfo(np.float32).max)


class _Scratch(threading.local):
    def __init__(self) -> None:
        self.lanes = np.zeros(PAGES * PAGE * kernel.LANES, np.uint32)
        self.keys = np.empty((2, 4096), np.int32)


_scratch = _Scratch()


class Tally:
    """What any number of samples added up to. One thread uses it at a time."""

    def __init__(self, layout: Layout) -> None:
        self.layout = layout
        self.counts = np.zeros((len(layout.targets), 3), np.uint64)
        self.channels = np.full((layout.channel_starts[-1], 2), np.nan)
        self._table = np.zeros(layout.taps * PAGES * layout.binned, np.uint32)
        self._owners = np.zeros(1, np.int64)
        self._pool = np.zeros(PAGE, np.uint64)

    def add(
        self, taps: NDArray[np.int64], arrays: Sequence[Any], wide: bool, sample: Floats, nonfinite: NDArray[np.int64]
    ) -> None:
        """Count one array for each tap. They must be C-contiguous, and float64 if `wide` or else float32.

        `sample` has each row's min, max and unmasked min, and `nonfinite[0]` the first row that was not finite.
        """
        layout, done = self.layout, 0
        objects = np.fromiter(map(id, arrays), np.int64, len(taps))
        while True:
            done = kernel.reduce(
                *(objects, taps, done, id(np.ndarray), wide, layout.binned),
                *(layout.first_view, layout.views, layout.bounds, sample, nonfinite),
                *(self.counts, self.channels, self._table, self._owners, self._pool, _scratch.lanes, _scratch.keys),
            )
            if done == len(taps):
                return
            self._reserve(PAGES)

    def absorb(self, other: "Tally") -> None:
        """Take over another tally's contents, which leaves it empty and ready for use."""
        self.counts += other.counts
        np.fmin(self.channels[:, 0], other.channels[:, 0], out=self.channels[:, 0])
        np.fmax(self.channels[:, 1], other.channels[:, 1], out=self.channels[:, 1])
        other.counts.fill(0)
        other.channels.fill(np.nan)
        if self.layout.binned:
            self._reserve(int(other._owners[0]))
            kernel.move_pages(other._owners, other._pool, self._table, self._owners, self._pool)

    def channel_ranges(self, row: int) -> Floats:
        """(channels, 2) for one tensor."""
        return self.channels[self.layout.channel_starts[row] : self.layout.channel_starts[row + 1]].copy()

    def histogram(self, row: int) -> Histogram:
        """Of one tensor's finite values."""
        if not self.layout.binned or not self.counts[row, 0]:
            return histogram.EMPTY
        parts = [self._clamped(source) for source in self.layout.targets[row].sources]
        return parts[0] if len(parts) == 1 else histogram.add(parts)

    def _clamped(self, source: Source) -> Histogram:
        pages = self._table[source.tap * PAGES : (source.tap + 1) * PAGES][_PAGE_ORDER]
        used = np.flatnonzero(pages)
        counts = self._pool.reshape(-1, PAGE)[pages[used]]
        negative = np.searchsorted(used, PAGES // 2)
        counts[:negative] = counts[:negative, ::-1]
        filled = np.flatnonzero(counts)
        ranks = used[filled // PAGE] * PAGE + filled % PAGE
        if source.low > -np.inf:
            np.maximum(ranks, _rank(source.low), out=ranks)
        if source.high < np.inf:
            np.minimum(ranks, _rank(source.high), out=ranks)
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
