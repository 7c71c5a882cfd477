"""What is known of the values of a network's tensors."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np

from calib.core.dump import Tensor
from calib.core.histogram import Floats
from calib.core.ranges import Range, real_values
from calib.exec.graph.nodes import Index
from calib.exec.match.matching import Match
from calib.quant.network import Network

Chooser = Callable[[Tensor], Range]


@dataclass(frozen=True)
class Channels:
    """One value for each channel of a tensor. From a dump alone, the mean and the variance are estimates."""

    low: Floats
    high: Floats
    mean: Floats
    variance: Floats

    def mapped(self, shift: Floats | float, scale: Floats | float) -> "Channels":
        """Those of `(x - shift) / scale`."""
        low, high, mean = ((values - shift) / scale for values in (self.low, self.high, self.mean))
        return Channels(low, high, mean, self.variance / np.square(scale))

    def within(self, low: float, high: float) -> "Channels":
        """With the extremes cut to a range."""
        return replace(self, low=self.low.clip(low, high), high=self.high.clip(low, high))


@dataclass(frozen=True)
class Observed:
    """The recordings of one tensor, of which each held a finite value."""

    tensors: list[Tensor]

    @property
    def extremes(self) -> Range:
        """The least and the greatest finite value."""
        return self.range(lambda tensor: (tensor.min or 0.0, tensor.max or 0.0))

    @property
    def size(self) -> float:
        """How many values it holds in a sample."""
        return self.count / len(self.tensors[0].dump.samples)

    @property
    def count(self) -> int:
        """How many values were recorded."""
        return self.tensors[0].count

    @property
    def flaw(self) -> str:
        """Why no range can serve it; empty if one can."""
        if any(real_values(tensor).fill for tensor in self.tensors):
            return "a mask"
        if any(tensor.nan_count or tensor.inf_count for tensor in self.tensors):
            return "NaN or Inf"
        return "nothing but zeros" if self.extremes == (0, 0) else ""

    @property
    def quietness(self) -> float:
        """The share of the largest magnitude under which a quarter of the samples stay. Those of zeros do not count."""
        peaks = np.abs(self.tensors[0].per_sample).max(axis=1)
        peaks = peaks[peaks > 0]
        return float(np.quantile(peaks, 0.25) / peaks.max()) if len(peaks) else 1.0

    @cached_property
    def moments(self) -> tuple[float, float]:
        """The mean, and the mean square."""
        histogram = self.tensors[0].histogram
        values, shares = histogram.centres(), histogram.counts / histogram.counts.sum()
        return float(values @ shares), float(np.square(values) @ shares)

    def range(self, choose: Chooser) -> Range:
        """One that covers the choice for each recording."""
        lows, highs = zip(*map(choose, self.tensors), strict=True)
        return min(lows), max(highs)

    def channels(self, axis: int, count: int) -> Channels | None:
        """The extremes along an axis that is counted from the end, if those were recorded."""
        # A dump counts a convolution's axis from the front, and Gemm's is both 1 and -1.
        axes = (1, -1) if axis == -1 else (1,)
        found = [np.array([t.channel_min, t.channel_max]) for t in self.tensors if t.channel_axis in axes]
        ends = np.nan_to_num([each for each in found if each.shape == (2, count)])
        return _estimated(ends[:, 0].min(0), ends[:, 1].max(0), *self.moments) if len(ends) else None


def _estimated(low: Floats, high: Floats, mean: float, power: float) -> Channels:
    """Share out a tensor's mean and power. Rare values set the extremes, so both grow more slowly than those."""
    width = high - low
    if low.min() >= 0 or (np.isclose(low, low.min(), rtol=0.01).mean() > 0.25 and high.max() > -4 * low.min()):
        # Many channels end at one floor, as after a Relu or a Gelu, and their values crowd near zero.
        floor, shares = low.clip(0), width**0.6
        means = (floor + shares * (mean - floor.mean()) / (shares.mean() or 1)).clip(low, high)
    else:
        # A small offset is more often a chance extreme than a mean.
        offsets = low + width * np.clip((mean - low.mean()) / (width.mean() or 1), 0, 1)
        means = np.sign(offsets) * (np.abs(offsets) - 0.15 * width).clip(0)
    shares = width**1.5
    variance = shares * (power - np.square(means).mean()) / (shares.mean() or 1)
    return Channels(low, high, means, variance.clip(np.square(width) / 4096, np.square(width) / 4))


def observe(network: Network, index: Index, match: Match) -> dict[str, Observed]:
    """By the names that tensors have in `network`, which was prepared from `index`."""
    recorded: dict[str, list[Tensor]] = {}
    for entry in index.entries:
        named = [tensor for tensor in match.tensors.get(entry.name, []) if tensor.min is not None]
        # Calls of one function, and sibling branches, use the same names.
        own = [tensor for tensor in named if tensor.key._replace(model=0) == entry.key]
        recorded.setdefault(entry.value, []).extend(own or named)

    def all_of(name: str) -> list[Tensor]:
        return [*recorded.get(name, []), *(t for other in network.origins.get(name, []) for t in all_of(other))]

    names = {*network.producers(), *(name for graph in network.graphs() for name in graph.inputs)}
    return {name: Observed(list(dict.fromkeys(tensors))) for name in names if (tensors := all_of(name))}
