"""What the plots draw, in a notebook and in the report alike. A mask's fill is left out of all of it."""

from typing import NamedTuple

import numpy as np

from calib.core import ranges
from calib.core.dump import Dump, Tensor
from calib.core.histogram import Floats
from calib.core.places import Places
from calib.core.ranges.spread import Spread

MINMAX_ONLY = "the dump holds only min and max, as --minmax-only leaves it"


class Envelope(NamedTuple):
    """Pairs of min and max, merged `group` at a time."""

    group: int
    extremes: Floats


def group_size(count: int, most: int) -> int:
    """How many of `count` things to take at a time, to be left with at most `most`."""
    return max(1, -(-count // most))


def envelope(extremes: Floats, most: int) -> Envelope:
    """Merge neighbours until at most `most` are left. No outlier is lost."""
    group = group_size(len(extremes), most)
    starts = np.arange(0, len(extremes), group)
    lows, highs = np.fmin.reduceat(extremes[:, 0], starts), np.fmax.reduceat(extremes[:, 1], starts)
    return Envelope(group, np.stack([lows, highs], axis=1))


def bars(tensor: Tensor, count: int) -> tuple[Floats, Floats] | None:
    """The edges and heights of `count` equal bars from min to max; None without a histogram of several values."""
    values = ranges.real_values(tensor)
    if tensor.dump.minmax_only or values.min is None or values.max is None:
        return None
    spread = Spread(values.histogram, values.min, values.max)
    if spread.low == spread.high:
        return None
    edges, total = np.linspace(spread.low, spread.high, count + 1), float(values.histogram.counts.sum())
    return edges, np.diff((spread.below(edges[1:-1]) * total).round(), prepend=0, append=total)


def samples(tensor: Tensor) -> Floats:
    """(samples, 2): min and max, NaN where a sample gave no value."""
    values = ranges.real_values(tensor)
    extremes = tensor.unmasked_per_sample if values.fill else tensor.per_sample
    return extremes if values.max is None else np.minimum(extremes, values.max)


def nonfinite_origins(tensor: Tensor, most: int) -> Floats | None:
    """For the samples, merged as by `envelope`, the row of the tensor at which NaN or Inf began; NaN if they did not.

    A dump keeps only that row for each sample. So this is None unless the tensor held such values at some time, and
    leaves out samples in which they began after it. In a loop, they can come back to earlier tensors.
    """
    if not (tensor.nan_count or tensor.inf_count):
        return None
    origins = tensor.dump.samples.first_nonfinite
    could_reach = (origins >= 0) & ((origins <= tensor.row) | (tensor.key.subgraph > 0))
    if not could_reach.any():
        return None
    starts = np.arange(0, len(origins), group_size(len(origins), most))
    return np.fmin.reduceat(np.where(could_reach, origins, np.nan), starts)


def channel_moments(tensor: Tensor, most: int) -> Floats | None:
    """(channels, 2): mean and standard deviation, pooled over the channels that `envelope` merges."""
    mean, std = tensor.channel_mean, tensor.channel_std
    if mean is None or std is None:
        return None
    group = np.arange(len(mean)) // group_size(len(mean), most)
    known = np.isfinite(mean + std)

    def average(values: Floats) -> Floats:
        return np.bincount(group, np.where(known, values, 0)) / np.bincount(group, known)

    with np.errstate(all="ignore"):  # A group that held no value is NaN.
        pooled = average(mean)
        return np.stack([pooled, np.sqrt(average(std**2 + (mean - pooled[group]) ** 2))], axis=1)


def why_empty(tensor: Tensor, places: Places) -> str:
    """Why a tensor has no range."""
    if tensor.nan_count or tensor.inf_count:
        return "no finite values"
    return "always empty" if places.runs(tensor.key) else "never ran"


def why_no_channels(tensor: Tensor) -> str:
    """Why a tensor has no plot of its channels; empty if it has one."""
    if tensor.dump.minmax_only:
        return MINMAX_ONLY
    if tensor.channel_axis is not None:
        return "they hold a mask's fill" if ranges.real_values(tensor).fill else ""
    if tensor.dump.totals.moments is None:
        return "this older dump has channels only at the inputs of weighted layers; record again for more"
    return "no weighted layer's channel axis extends to this tensor"


def methods(dump: Dump) -> list[str]:
    """The range methods that a dump supports."""
    return [name for name, method in ranges.METHODS.items() if not (method.needs_histogram and dump.minmax_only)]


def method_ranges(tensor: Tensor) -> dict[str, ranges.Range]:
    """The range by each of `methods`, at its default parameters; none if it never held a value."""
    return {} if tensor.min is None else {method: ranges.choose(tensor, method) for method in methods(tensor.dump)}


def network(dump: Dump) -> Floats:
    """(tensors, 2): min and max, NaN for a constant."""
    extremes = dump.totals.extremes.copy()
    for row, info in enumerate(dump.catalog.tensors):
        if info.constant:
            extremes[row] = np.nan
        elif info.mask_role:
            values = ranges.real_values(Tensor(dump, row))
            extremes[row] = np.array([values.min, values.max], float)
    return extremes


def linear_reach(extremes: Floats) -> float | None:
    """Where an axis for these ranges should turn logarithmic; None if they are alike enough for a linear one."""
    peaks = np.abs(extremes).max(axis=1)
    peaks = peaks[peaks > 0]
    if not len(peaks) or peaks.max() < 20 * np.median(peaks):
        return None
    return float(10 ** np.floor(np.log10(np.median(peaks))))
