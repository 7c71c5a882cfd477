"""Each tensor's statistics over all samples, and how they merge."""

from collections.abc import Container, Sequence
from dataclasses import dataclass, replace

import numpy as np
from numpy.typing import NDArray

from calib.core import histogram, moments, shapes
from calib.core.histogram import Floats, Histogram
from calib.core.shapes import InputShapes


@dataclass(frozen=True)
class Totals:
    """Indexed by row. Extremes are of finite values, and NaN where there was none."""

    extremes: Floats
    """(tensors, 2): min and max."""
    counts: NDArray[np.uint64]
    """(tensors, 3): finite, NaN and Inf values."""
    histograms: list[Histogram]
    """Empty ones if only min and max were recorded."""
    channels: list[Floats]
    """(channels, 2) each; no channels where no axis applies, or if only min and max were recorded."""
    executions: NDArray[np.uint64]
    """How often each of the catalog's subgraphs ran."""
    moments: list[Floats] | None = None
    """(channels, 3) beside each of `channels`: count, mean and variance. None in a dump of format version 1."""
    shapes: InputShapes | None = None
    """None in a dump of format version 1."""

    def channel_total(self, row: int) -> int:
        """How many channels a tensor has.

        Where shape inference fails, a tensor can turn out not to have the axis that the plan expected. It then has
        values while none of its channels does, and counts as having none.
        """
        channels = self.channels[row]
        return 0 if self.counts[row, 0] and np.isnan(channels).all() else len(channels)


def add(parts: Sequence[Totals]) -> Totals:
    """The totals of all the parts' samples. They are exact and the same in any order, but for the moments' rounding.

    What any part lacks, be it moments, shapes or a tensor's channels, the sum lacks too.
    """
    channels = list(zip(*(part.channels for part in parts), strict=True))
    alike = [len(set(map(len, row))) == 1 for row in channels]
    all_moments = [part.moments for part in parts if part.moments is not None]
    all_shapes = [part.shapes for part in parts if part.shapes is not None]
    pooled = None
    if len(all_moments) == len(parts):
        rows = zip(*all_moments, strict=True)
        pooled = [moments.add(row) if same else np.empty((0, 3)) for row, same in zip(rows, alike, strict=True)]
    return Totals(
        widest([part.extremes for part in parts]),
        np.sum([part.counts for part in parts], axis=0, dtype=np.uint64),
        [histogram.add(row) for row in zip(*(part.histograms for part in parts), strict=True)],
        [widest(row) if same else np.empty((0, 2)) for row, same in zip(channels, alike, strict=True)],
        np.sum([part.executions for part in parts], axis=0, dtype=np.uint64),
        pooled,
        shapes.add(all_shapes) if len(all_shapes) == len(parts) else None,
    )


def without_channels(totals: Totals, rows: Container[int]) -> Totals:
    """The totals with no channels in some rows."""

    def emptied(arrays: list[Floats]) -> list[Floats]:
        return [array[:0] if row in rows else array for row, array in enumerate(arrays)]

    return replace(totals, channels=emptied(totals.channels), moments=totals.moments and emptied(totals.moments))


def widest(ranges: Sequence[Floats] | Floats) -> Floats:
    """Reduce (n, ..., 2) pairs of min and max along the first axis, ignoring NaN."""
    stacked = np.asarray(ranges)
    return np.stack([np.fmin.reduce(stacked[..., 0]), np.fmax.reduce(stacked[..., 1])], axis=-1)
