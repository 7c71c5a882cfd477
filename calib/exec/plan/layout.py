"""Which tap feeds which tensor's statistics, as tables that the kernel reads."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from calib.exec.plan.channels import Channels
from calib.exec.stats.kernel import LAST_AXIS


class Source(NamedTuple):
    """A tap whose elements, clamped to [low, high], belong to a tensor."""

    tap: int
    low: float
    high: float


class Target(NamedTuple):
    """What is recorded of one tensor, and from where."""

    sources: list[Source]
    channels: Channels | None
    masked: bool


class Layout:
    """The kernel's tables for a list of tensors by row. A *view* is one source of one tensor, grouped by tap."""

    def __init__(self, targets: Sequence[Target], taps: int, binned: bool) -> None:
        self.targets, self.taps, self.binned = targets, taps, binned
        self.channel_starts = np.cumsum([0, *(target.channels.size if target.channels else 0 for target in targets)])
        pairs = sorted((source.tap, row, source) for row, target in enumerate(targets) for source in target.sources)
        self.first_view = np.searchsorted([tap for tap, _, _ in pairs], np.arange(taps + 1))
        self.views = np.array([self._view(row) for _, row, _ in pairs], np.int64).reshape(-1, 5)
        self.bounds = np.array([source[1:] for _, _, source in pairs], np.float64).reshape(-1, 2)

    def _view(self, row: int) -> tuple[int, ...]:
        _, channels, masked = self.targets[row]
        axis, count = (LAST_AXIS if channels.last else channels.axis, channels.size) if channels else (0, 0)
        return row, axis, self.channel_starts[row], count, masked
