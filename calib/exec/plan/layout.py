"""Which tap feeds which tensor's statistics, as tables that the kernel reads."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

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


class Layout:
    """The kernel's tables for a list of tensors by row. Views and scans are grouped by tap.

    A *scan* takes the statistics of each channel of a clamped tap, into consecutive *slots*. Views that differ only in
    their tensor share a scan.
    """

    def __init__(self, rows: Sequence[RowLayout], taps: int, binned: bool) -> None:
        self.rows, self.taps, self.binned = rows, taps, binned
        self.channel_starts = np.cumsum([0, *(row.channel_count for row in rows)])
        """Where each tensor's channels start among those of all tensors."""
        views = sorted(((view, row) for row in range(len(rows)) for view in rows[row].views), key=lambda v: v[0].tap)
        self.first_view = np.searchsorted([view.tap for view, _ in views], np.arange(taps + 1))
        self.views = np.array([(row, rows[row].masked) for _, row in views], np.int64).reshape(-1, 2)
        self.view_bounds = np.array([(view.low, view.high) for view, _ in views], np.float64).reshape(-1, 2)

        first_slots: dict[tuple[int, float, float, int, int], int] = {}
        self.slots, links = 0, []
        for (tap, low, high, channels), row in views:
            if channels:
                scan = tap, low, high, channels.axis, channels.size
                if scan not in first_slots:
                    first_slots[scan] = self.slots
                    self.slots += channels.size
                links.append((first_slots[scan], self.channel_starts[row] + channels.first, channels.size))
        self.first_scan = np.searchsorted([scan[0] for scan in first_slots], np.arange(taps + 1))
        self.scans = np.array([(*scan[3:], slot) for scan, slot in first_slots.items()], np.int64).reshape(-1, 3)
        self.scan_bounds = np.array([scan[1:3] for scan in first_slots], np.float64).reshape(-1, 2)
        self.links = np.array(links, np.int64).reshape(-1, 3)
        """Which slots make up which tensors' channels: the first slot, the first channel, and how many."""
