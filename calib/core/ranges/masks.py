"""Tell an attention mask's fill from real values, and decide how far a range must reach to keep the mask working."""

import math
from dataclasses import dataclass
from functools import cached_property
from itertools import takewhile

import numpy as np

from calib.core.catalog import MASK_FLOOR
from calib.core.dump import Dump, Tensor
from calib.core.histogram import Floats, Histogram
from calib.core.ranges.grid import Range

MARGIN = 12.0
"""A score this far below another has e^-12 of its weight: 300 of them together round to nothing in 8 bits."""
UNSEEN_SPAN = 256.0
"""Stands for the span of scores that a fused attention operator keeps to itself."""
SCALED_FLOOR = -64.0
"""Fill that was divided along with the scores, as by the root of a head's size, still lies below this."""
_SOFTMAX = ("Softmax", "LogSoftmax", "Exp")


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
            source, factor = _scaled_from(self.tensor.dump, self.tensor.row) or (self.tensor, 1.0)
            extremes = np.where(extremes >= self.min, extremes, source.unmasked_per_sample * factor)
            extremes = extremes.clip(self.min, self.max)
        return extremes[~np.isnan(extremes).any(axis=1)]


def real_values(tensor: Tensor) -> RealValues:
    """Take the fill out of a tensor that has a mask role.

    Fill lies past `MASK_FLOOR` and beyond a gap. Values that run on past the floor without one are real.
    """
    role, low, high = tensor.info.mask_role, tensor.min, tensor.max
    if scaled := _scaled_from(tensor.dump, tensor.row):
        before, factor = real_values(scaled[0]), scaled[1]
        if before.fill and before.min is not None and high is not None:
            return RealValues(tensor, min(before.min * factor, high), high, before.fill)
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
    if _is_idle(tensor.dump, tensor.row):
        # A range of no width would switch it off, and nothing shows whether it is added or subtracted.
        depth = 1.0 if _is_indicator(tensor) else _depth(tensor)
        return -depth, depth
    if not real.fill and not _awaits_fill(tensor.dump, tensor.row):
        return chosen
    depth = _depth(tensor)
    return (low, (real.max or 0.0) + depth) if real.fill > 0 else ((real.min or 0.0) - depth, high)


def _scaled_from(dump: Dump, row: int) -> tuple[Tensor, float] | None:
    """Earlier scores that reach the floor, and the factor by which these are the same, scaled to stay above it."""
    extremes, counts = dump.totals.extremes, dump.totals.counts
    low, high = extremes[row]
    if dump.catalog.tensors[row].mask_role != "scores" or not MASK_FLOOR < low < SCALED_FLOOR:
        return None
    for earlier in _behind(dump, row):
        if extremes[earlier, 0] <= MASK_FLOOR and counts[earlier, 0] == counts[row, 0]:
            factor = float(low / extremes[earlier, 0])
            if math.isclose(extremes[earlier, 1] * factor, high, rel_tol=0.01):
                return Tensor(dump, earlier), factor
    return None


def _behind(dump: Dump, row: int) -> list[int]:
    """The scores from a row back to the last Softmax."""
    infos = dump.catalog.tensors
    rows = takewhile(lambda earlier: infos[earlier].operator not in _SOFTMAX, range(row, -1, -1))
    return [earlier for earlier in rows if infos[earlier].mask_role == "scores"]


def _is_idle(dump: Dump, row: int) -> bool:
    """Whether it is a mask that stayed at zero, as samples without padding leave it."""
    info, totals = dump.catalog.tensors[row], dump.totals
    return bool(info.mask_role) and not (info.constant or totals.extremes[row].any() or totals.counts[row, 2])


def _awaits_fill(dump: Dump, row: int) -> bool:
    """Whether these are scores that a mask has joined, though it may have masked nothing in calibration."""
    infos = dump.catalog.tensors
    if infos[row].mask_role != "scores":
        return False
    joins = {infos[earlier].operator for earlier in _behind(dump, row)}
    added = not joins.isdisjoint(("Add", "Sub", "Sum"))
    return "Where" in joins or (added and any(_is_idle(dump, mask) for mask in dump.catalog.masked if mask < row))


def _is_indicator(tensor: Tensor) -> bool:
    """Whether a mask, such as 1 - attention_mask, is yet to be multiplied by its fill."""
    ahead = takewhile(lambda info: info.mask_role != "scores", tensor.dump.catalog.tensors[tensor.row + 1 :])
    return any(info.mask_role and info.operator == "Mul" and not info.constant for info in ahead)


def _takes_fill(dump: Dump, row: int) -> bool:
    held = dump.totals.extremes[row, 0] <= MASK_FLOOR or dump.totals.counts[row, 2] or _scaled_from(dump, row)
    return bool(held) or _awaits_fill(dump, row)


def _gap(magnitudes: Floats) -> float:
    """The first doubling of the floor's size that has nothing in the octave below it."""
    edge = -MASK_FLOOR
    while ((magnitudes >= edge / 2) & (magnitudes < edge)).any():
        edge *= 2
    return edge


def _depth(tensor: Tensor) -> float:
    """How far past its real values a tensor's fill must lie."""
    dump, infos = tensor.dump, tensor.dump.catalog.tensors
    rows = [row for row in dump.catalog.masked if infos[row].mask_role == "scores"]
    rows = [row for row in rows if infos[row].key.model == tensor.key.model]
    unmasked = np.fmin.reduce(dump.samples.unmasked_min[:], initial=np.nan)

    def least(row: int) -> float:
        source, factor = _scaled_from(dump, row) or (Tensor(dump, row), 1.0)
        return float(unmasked[dump.catalog.masked[source.row]] * factor)

    lows = [least(row) for row in rows]
    widths = (dump.totals.extremes[rows, 1] - lows).tolist()
    spans = {row: width for row, width in zip(rows, widths, strict=True) if width > 0}

    def margin(row: int) -> float:
        # Scores that are scaled down after the mask joins them take the margin down with them.
        ahead = takewhile(lambda later: infos[later].operator not in _SOFTMAX, range(row + 1, len(infos)))
        scaled = [
            spans[later]
            for later in ahead
            if later in spans and infos[later].operator in ("Mul", "Div") and _takes_fill(dump, later)
        ]
        return MARGIN * max(1.0, spans[row] / scaled[-1] if scaled else 1.0)

    if tensor.info.mask_role == "scores" and tensor.row in spans:
        return margin(tensor.row)
    # A mask must outweigh the scores that it is yet to be added to.
    return max((span + margin(row) for row, span in spans.items()), default=UNSEEN_SPAN)
