"""Histograms whose bins are the top 16 bits of a float32.

They need no range, merge by addition in any order, and no bin is wider than 0.8% of its value.
"""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

Bins = NDArray[np.uint16]
Floats = NDArray[np.float64]


class Histogram(NamedTuple):
    """The bins in use, in ascending order of value, and how many values each holds. Zero is in bin 0."""

    bins: Bins
    counts: NDArray[np.uint64]

    def edges(self) -> tuple[Floats, Floats]:
        """The least and the greatest float32 of each bin. The bin of zero has no width."""
        first = self.bins.astype(np.uint32) << 16
        inner = first.view(np.float32).astype(np.float64)
        outer = np.where(self.bins == 0, 0.0, (first | 0xFFFF).view(np.float32).astype(np.float64))
        return np.minimum(inner, outer), np.maximum(inner, outer)

    def centres(self) -> Floats:
        """The middle of each bin."""
        low, high = self.edges()
        return (low + high) / 2

    def quantile(self, q: float) -> float:
        """NumPy's linear quantile, taking the values of a bin as evenly spread. The histogram must not be empty."""
        ends = np.cumsum(self.counts, dtype=np.float64)
        rank = q * (ends[-1] - 1)
        neighbours = np.array([np.floor(rank), np.ceil(rank)])
        at = np.searchsorted(ends, neighbours, side="right")
        low, high = Histogram(self.bins[at], self.counts[at]).edges()
        below, above = high - (high - low) * (ends[at] - neighbours - 0.5) / self.counts[at]
        return float(below + (above - below) * (rank - neighbours[0]))


EMPTY = Histogram(np.empty(0, np.uint16), np.empty(0, np.uint64))


def to_ranks(bins: Bins) -> Bins:
    """Renumber bins so that they sort as their values do."""
    return np.where(bins & 0x8000, ~bins, bins | 0x8000)


def from_ranks(ranks: Bins) -> Bins:
    """Undo `to_ranks`."""
    return np.where(ranks & 0x8000, ranks & 0x7FFF, ~ranks)


def add(parts: Sequence[Histogram]) -> Histogram:
    """The histogram of all the parts' values. A part's bins may repeat and come in any order."""
    ranks = to_ranks(np.concatenate([part.bins for part in parts]))
    if not len(ranks):
        return EMPTY
    order = np.argsort(ranks, kind="stable")
    ranks = ranks[order]
    starts = np.flatnonzero(np.concatenate([[True], ranks[1:] != ranks[:-1]]))
    counts = np.add.reduceat(np.concatenate([part.counts for part in parts])[order], starts)
    return Histogram(from_ranks(ranks[starts]), counts)
