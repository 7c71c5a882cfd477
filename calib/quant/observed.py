"""What is known of the values of a network's tensors."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np

from calib.core.dump import Tensor
from calib.core.histogram import Floats
from calib.core.ranges import Range, real_values
from calib.exec.graph import Index
from calib.exec.matching import Match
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
        found = [t for t in self.tensors if t.channel_axis in axes and np.size(t.channel_min) == count]
        if not found:
            return None
        low, high = (np.array([getattr(t, side) for t in found]) for side in ("channel_min", "channel_max"))
        low, high = np.nan_to_num(low).min(0), np.nan_to_num(high).max(0)
        # Take every channel to have one distribution, stretched to its own extremes, and fit that to the whole.
        width, (mean, power) = high - low, self.moments
        means = low + width * np.clip((mean - low.mean()) / (width.mean() or 1), 0, 1)
        spread = (power - np.square(means).mean()) / (np.square(width).mean() or 1)
        return Channels(low, high, means, np.square(width) * np.clip(spread, 1 / 1024, 1 / 12))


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

    names = {*network.main.inputs, *network.producers()}
    return {name: Observed(list(dict.fromkeys(tensors))) for name in names if (tensors := all_of(name))}
