"""Tell an attention mask's fill from real values, and decide how far a range must reach to keep the mask working."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np

from calib.core.catalog import MASK_FLOOR
from calib.core.dump import Dump, Tensor
from calib.core.histogram import Floats, Histogram
from calib.core.ranges.grid import Range

MARGIN = 12.0
"""A score this far below another has e^-12 of its weight: 300 of them together round to nothing in 8 bits."""
UNSEEN_SPAN = 256.0
"""Stands for the span of scores that a fused attention operator keeps to itself."""


@dataclass(frozen=True)
class RealValues:
    """A tensor's finite values without a mask's fill. `min` and `max` are None if there are none."""

    tensor: Tensor
    min: float | None
    max: float | None
    fill: int = 0
    """The sign of the fill, or 0 if it held none. A mask that is subtracted has a positive one."""

    @cached_property
    def histogram(self) -> Histogram:
        """The bins from `min` to `max`."""
        whole = self.tensor.histogram
        if not self.fill:
            return whole
        low, high = whole.edges()
        kept = slice(0) if self.min is None or self.max is None else (high >= self.min) & (low <= self.max)
        return Histogram(whole.bins[kept], whole.counts[kept])

    @cached_property
    def per_sample(self) -> Floats:
        """The min and max of each sample that had real values."""
        extremes = self.tensor.per_sample
        if self.fill and self.min is not None:
            extremes = np.where(extremes >= self.min, extremes, self.tensor.unmasked_per_sample)
            extremes = extremes.clip(self.min, self.max)
        return extremes[~np.isnan(extremes).any(axis=1)]


def real_values(tensor: Tensor) -> RealValues:
    """Take the fill out of a tensor that has a mask role.

    Fill lies past `MASK_FLOOR` and beyond a gap. Values that run on past the floor without one are real.
    """
    role, low, high = tensor.info.mask_role, tensor.min, tensor.max
    if not role or low is None or high is None or (low > MASK_FLOOR and high < -MASK_FLOOR):
        return RealValues(tensor, low, high, -1 if role and tensor.inf_count else 0)
    known = [tensor.per_sample.ravel(), tensor.unmasked_per_sample.ravel()]
    if not tensor.dump.minmax_only:
        # A bin's inner edge never lies beyond the exact extreme that the samples give.
        below, above = tensor.histogram.edges()
        known.append(np.where(below < 0, above, below).clip(low, high))
    values = np.concatenate(known)
    real = values[values > -_gap(-values)]
    fill = -1 if tensor.inf_count or low not in real else 0
    if role == "mask" and not fill and high >= (ceiling := _gap(values)):
        real, fill = real[real < ceiling], 1
    return (
        RealValues(tensor, float(real.min()), float(real.max()), fill)
        if len(real)
        else RealValues(tensor, None, None, fill)
    )


def reach(real: RealValues, chosen: Range) -> Range:
    """Extend the range chosen for the real values, so that fill clipped to it still vanishes in the Softmax."""
    tensor, (low, high) = real.tensor, chosen
    # Samples without padding leave a mask at zero, and a range of no width would switch it off.
    idle = tensor.info.mask_role == "mask" and tensor.min == tensor.max == 0 and not tensor.info.constant
    if not real.fill and not idle:
        return chosen
    # A mask must outweigh the scores that it is yet to be added to.
    depth = MARGIN + (_span_of_scores(tensor.dump, tensor.key.model) if tensor.info.mask_role == "mask" else 0)
    return (low, (real.max or 0.0) + depth) if real.fill > 0 else ((real.min or 0.0) - depth, high)


def _gap(magnitudes: Floats) -> float:
    """The first doubling of the floor's size that has nothing in the octave below it."""
    edge = -MASK_FLOOR
    while ((magnitudes >= edge / 2) & (magnitudes < edge)).any():
        edge *= 2
    return edge


def _span_of_scores(dump: Dump, model: int) -> float:
    infos = dump.catalog.tensors
    masked = dump.catalog.masked
    rows = [row for row in masked if infos[row].mask_role == "scores" and infos[row].key.model == model]
    lows = np.fmin.reduce(dump.samples.unmasked_min[:], initial=np.nan)[[masked[row] for row in rows]]
    span = float(np.fmax.reduce(dump.totals.extremes[rows, 1] - lows, initial=np.nan))
    return UNSEEN_SPAN if np.isnan(span) else span
