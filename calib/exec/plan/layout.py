"""Which tap feeds which tensor's statistics, as tables that the kernel reads."""

import math
from collections.abc import Sequence
from itertools import accumulate
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from calib.core.histogram import Floats

# The columns of `KernelTables.views` and of `KernelTables.scans`.
ROW, MASKED = range(2)
AXIS, CHANNELS, SLOT = range(3)
LAST_AXIS = -128
"""In place of an axis: cut the flat array into rows, whatever its shape."""


class TapChannels(NamedTuple):
    """The channels of a tap that are those of a tensor from number `first` on."""

    axis: int
    """Of the tap, or `LAST_AXIS`."""
    size: int
    first: int = 0


class TapView(NamedTuple):
    """A tap whose elements, clamped to [low, high], belong to a tensor."""

    tap: int
    low: float
    high: float
    channels: TapChannels | None


class RowLayout(NamedTuple):
    """What is recorded of one tensor, and from where."""

    views: list[TapView]
    channel_count: int
    masked: bool


class KernelTables(NamedTuple):
    """Views and scans, grouped by tap. Those of tap `t` are from `first_view[t]` and `first_scan[t]` on.

    A *scan* takes the statistics of each channel of a clamped tap, into consecutive *slots*. Views that differ only in
    their tensor share a scan. With histograms, each tap's first scan is unclamped, though it may have no channels.
    """

    first_view: NDArray[np.int64]
    views: NDArray[np.int64]
    view_bounds: Floats
    first_scan: NDArray[np.int64]
    scans: NDArray[np.int64]
    scan_bounds: Floats


class _Scan(NamedTuple):
    tap: int
    clamped: bool = False
    low: float = -math.inf
    high: float = math.inf
    axis: int = 0
    channels: int = 0


class Layout:
    """Where the statistics of a list of tensors come from, and where they are kept. `binned` asks for histograms."""

    def __init__(self, rows: Sequence[RowLayout], taps: int, binned: bool) -> None:
        self.rows, self.taps, self.binned = rows, taps, binned
        self.channel_starts = np.cumsum([0, *(row.channel_count for row in rows)])
        """Where each tensor's channels start among those of all tensors."""
        views = sorted(((view, row) for row in range(len(rows)) for view in rows[row].views), key=lambda v: v[0].tap)
        uses = [
            (_Scan(tap, low > -math.inf or high < math.inf, low, high, *channels[:2]), row, channels.first)
            for (tap, low, high, channels), row in views
            if channels
        ]
        wanted = {scan for scan, _, _ in uses}
        unscanned = set(range(taps if binned else 0)) - {scan.tap for scan in wanted if not scan.clamped}
        scans = sorted([*wanted, *map(_Scan, unscanned)])
        starts = [0, *accumulate(scan.channels for scan in scans)]
        slots = dict(zip(scans, starts, strict=False))
        self.slots = starts[-1]
        self.widest_scan = max([1, *(scan.channels for scan in scans)])
        links = [(slots[scan], self.channel_starts[row] + first, scan.channels) for scan, row, first in uses]
        self.links = np.array(links, np.int64).reshape(-1, 3)
        """Which slots make up which tensors' channels: the first slot, the first channel, and how many."""
        self.tables = KernelTables(
            np.searchsorted([view.tap for view, _ in views], np.arange(taps + 1)),
            np.array([(row, rows[row].masked) for _, row in views], np.int64).reshape(-1, 2),
            np.array([(view.low, view.high) for view, _ in views], np.float64).reshape(-1, 2),
            np.searchsorted([scan.tap for scan in scans], np.arange(taps + 1)),
            np.array([(scan.axis, scan.channels, slots[scan]) for scan in scans], np.int64).reshape(-1, 3),
            np.array([(scan.low, scan.high) for scan in scans], np.float64).reshape(-1, 2),
        )
