"""Each tensor's statistics over all samples, and how they merge."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from calib.core import histogram
from calib.core.histogram import Floats, Histogram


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


def add(parts: Sequence[Totals]) -> Totals:
    """The totals of all the parts' samples: exact, and the same in any order."""
    return Totals(
        widest([part.extremes for part in parts]),
        np.sum([part.counts for part in parts], axis=0, dtype=np.uint64),
        [histogram.add(row) for row in zip(*(part.histograms for part in parts), strict=True)],
        [widest(row) for row in zip(*(part.channels for part in parts), strict=True)],
        np.sum([part.executions for part in parts], axis=0, dtype=np.uint64),
    )


def widest(ranges: Sequence[Floats] | Floats) -> Floats:
    """Reduce (n, ..., 2) pairs of min and max along the first axis, ignoring NaN."""
    stacked = np.asarray(ranges)
    return np.stack([np.fmin.reduce(stacked[..., 0]), np.fmax.reduce(stacked[..., 1])], axis=-1)
