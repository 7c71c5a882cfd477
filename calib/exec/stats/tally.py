"""Running counts, histograms and per-channel ranges, in the form that the kernel updates."""

import threading
from collections.abc import Callable, Sequence
from functools import lru_cache
from typing import Any

import numba
import numpy as np
from numpy.typing import NDArray

from calib.core import histogram
from calib.core.errors import CalibError
from calib.core.histogram import Floats, Histogram
from calib.exec.plan.layout import Layout, TapView
from calib.exec.stats import kernel, pages, scanning
from calib.exec.stats.kernel import RunningTally, SampleTally
from calib.exec.stats.pages import MOST_PAGES, PAGE, PAGES, PagePool

_LARGEST = float(np.finfo(np.float32).max)
_NO_EXTREMES = np.array([[np.inf], [-np.inf]])
_IDENTITIES = id(np.ndarray), id(None)


class _ThreadScratch(threading.local):
    def __init__(self) -> None:
        self.lanes = np.zeros(pages.LANES * pages.LANE_STRIDE, np.uint32)
        self.bins, self.counts = np.empty(PAGES * PAGE, np.uint16), np.empty(PAGES * PAGE, np.uint64)


_thread = _ThreadScratch()


class Tally:
    """What any number of samples added up to. One thread uses it at a time."""

    def __init__(self, layout: Layout) -> None:
        kernel.check_array_layout()
        self.layout = layout
        self.counts = np.zeros((len(layout.rows), 3), np.uint64)
        self._extremes = np.repeat(_NO_EXTREMES, layout.slots, axis=1)
        self._running, self._sums = RunningTally(self.counts, self._extremes), scanning.make_sums(layout.widest_scan)
        table = np.zeros(layout.taps * MOST_PAGES * layout.binned, np.uint32)
        self._pool = PagePool(table, np.zeros(1, np.int64), np.zeros(PAGE, np.uint32))
        self._machine_code: Callable[..., int] | None = None

    def add(self, taps: NDArray[np.int64], arrays: Sequence[Any], wide: bool, sample: SampleTally) -> None:
        """Count one array for each tap. They must be C-contiguous, and float64 if `wide` or else float32."""
        held, done = list(arrays), 0
        assert len(held) >= len(taps)
        tables, scratch = self.layout.tables, (_thread.lanes, self._sums)
        while True:
            done = (self._machine_code or self._first_reduce)(
                id(held), taps, done, _IDENTITIES, wide, tables, sample, self._running, self._pool, scratch
            )
            if done == len(taps):
                return
            if done == kernel.UNREADABLE:
                raise CalibError("this ONNX Runtime gave a tensor that is not a contiguous NumPy array: upgrade calib")
            self._reserve(MOST_PAGES)

    def absorb(self, other: "Tally") -> None:
        """Take over another tally's contents, which leaves it empty and ready for use."""
        self.counts += other.counts
        np.minimum(self._extremes[0], other._extremes[0], out=self._extremes[0])
        np.maximum(self._extremes[1], other._extremes[1], out=self._extremes[1])
        other.counts.fill(0)
        other._extremes[:] = _NO_EXTREMES
        if self.layout.binned:
            self._reserve(2 * int(other._pool.owners[0]))  # Each page may need one of carries.
            pages.move(other._pool, self._pool)

    @property
    def histogram_bytes(self) -> int:
        """The size of the pages in use."""
        return int(self._pool.owners[0]) * PAGE * self._pool.counts.itemsize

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

    def _first_reduce(self, *arguments: Any) -> int:
        """Call the kernel, and let later calls go straight to its machine code.

        Numba would otherwise inspect the arguments' types each time, which holds the GIL. They never change.
        """
        dispatcher: Any = kernel.reduce
        try:
            done: int = dispatcher(*arguments)
        except (numba.core.errors.NumbaError, NotImplementedError) as error:
            remedy = (
                "unset NUMBA_DISABLE_JIT" if numba.config.DISABLE_JIT else "upgrade calib, or install an earlier Numba"
            )
            raise CalibError(f"Numba {numba.__version__} cannot compile calib's kernel: {remedy}") from error
        if len(dispatcher.signatures) == 1:
            self._machine_code = dispatcher.get_overload(dispatcher.signatures[0])
        return done

    def _clamped(self, view: TapView) -> Histogram:
        bins, counts = _thread.bins, _thread.counts
        used = pages.read(self._pool, view.tap, _rank(view.low), _rank(view.high), bins, counts)
        return Histogram(bins[:used].copy(), counts[:used].copy())

    def _reserve(self, more: int) -> None:
        old = self._pool
        used = int(old.owners[0]) + 1
        if used + more >= len(old.owners):
            # Pages that are never written take no memory.
            size = max(2 * (used + more), 128 * self.layout.taps)
            self._pool = PagePool(old.table, np.empty(size, np.int64), np.empty(size * PAGE, np.uint32))
            self._pool.owners[:used], self._pool.counts[: used * PAGE] = old.owners[:used], old.counts[: used * PAGE]


@lru_cache(256)
def _rank(bound: float) -> int:
    saturated = np.float32(min(max(bound, -_LARGEST), _LARGEST) if np.isfinite(bound) else bound)
    return int(histogram.to_ranks(np.array(saturated.view(np.uint32) >> 16, np.uint16)))
