"""What the dump says of the values of a graph's tensors."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np

from calib.core.dump import Tensor
from calib.core.histogram import Floats
from calib.core.ranges import Range, RealValues, real_values
from calib.exec.graph import operators
from calib.exec.graph.nodes import Index
from calib.quant.graph.model import ModelGraph
from calib.quant.graph.proto import Shapes

_UNIFORM_POINTS = 64
_OF_THE_SOURCE = ("real", "distribution", "has_moments", "source_channels")
_SAME_RANK = operators.ELEMENTWISE | operators.POOLS | operators.NORMALIZATIONS | {"Concat", "Resize", "Pad"}


@dataclass(frozen=True)
class ChannelStats:
    """One value for each channel of a tensor. A tensor whose channels were not recorded counts as a single one."""

    axis: int | None
    """Counted from the end where the rank is known. None for the single channel."""
    low: Floats
    high: Floats
    mean: Floats
    variance: Floats

    def __len__(self) -> int:
        return len(self.low)

    @property
    def power(self) -> Floats:
        """The mean square."""
        return self.variance + np.square(self.mean)

    def mapped(self, shift: Floats | float, scale: Floats | float) -> "ChannelStats":
        """Those of `(x - shift) / scale`, for a positive scale."""
        low, high, mean = ((values - shift) / scale for values in (self.low, self.high, self.mean))
        return ChannelStats(self.axis, low, high, mean, self.variance / np.square(scale))


@dataclass(frozen=True, eq=False)
class Observed:
    """The recording of one tensor."""

    tensors: list[Tensor]
    """Several if the dump cannot tell which of them this is, as for two calls of one function. Each held a value."""
    source: str
    """The tensor of the user's model that was recorded."""
    rank: int | None
    shift: Floats | float = 0.0
    scale: Floats | float = 1.0
    """Smoothing makes tensors that are `(source - shift) / scale` along the channels."""
    assumed: tuple[int, int] | None = None
    """The axis and the number of those channels, if they are not the recorded ones."""

    @cached_property
    def real(self) -> list[RealValues]:
        """The recordings without a mask's fill."""
        return [real_values(tensor) for tensor in self.tensors]

    @property
    def extremes(self) -> Range:
        """The least and the greatest value of the source, other than a mask's fill."""
        return min(each.min or 0.0 for each in self.real), max(each.max or 0.0 for each in self.real)

    @property
    def count(self) -> int:
        """How many values were recorded."""
        return self.tensors[0].count + self.tensors[0].inf_count + self.tensors[0].nan_count

    @property
    def size(self) -> float:
        """How many values it takes in a run of its model, on average."""
        dump, model = self.tensors[0].dump, self.tensors[0].key.model
        if len(dump.catalog.models) == 1:
            return self.count / len(dump.samples)
        main = next(at for at, info in enumerate(dump.catalog.subgraphs) if info.model == model and info.parent < 0)
        return self.count / int(dump.totals.executions[main])

    @property
    def masked(self) -> bool:
        """Whether it held an attention mask's fill."""
        return any(each.fill for each in self.real)

    @property
    def flaw(self) -> str:
        """What it held that no plain range can serve; empty if there is nothing."""
        if self.masked:
            return "a mask"
        if any(tensor.nan_count or tensor.inf_count for tensor in self.tensors):
            return "NaN or Inf"
        return "nothing but zeros" if self.extremes == (0, 0) else ""

    @cached_property
    def distribution(self) -> tuple[Floats, Floats]:
        """Values of the source in ascending order, and the share of each. With no histogram, all are as likely."""
        low, high = self.extremes
        if self.tensors[0].dump.minmax_only or not len((histogram := self.real[0].histogram).bins):
            return np.linspace(low, high, _UNIFORM_POINTS), np.full(_UNIFORM_POINTS, 1 / _UNIFORM_POINTS)
        return histogram.centres().clip(low, high), histogram.counts / histogram.counts.sum(dtype=np.float64)

    @cached_property
    def has_moments(self) -> bool:
        """Whether each channel's mean and variance were recorded."""
        return all(tensor.channel_mean is not None for tensor in self.tensors) and (
            len({(tensor.channel_axis, len(tensor.dump.totals.channels[tensor.row])) for tensor in self.tensors}) == 1
        )

    @cached_property
    def channels(self) -> ChannelStats:
        """Of this tensor, with its shift and scale."""
        return self.source_channels.mapped(self.shift, self.scale)

    @cached_property
    def source_channels(self) -> ChannelStats:
        """Of the source."""
        if not self.has_moments or self.masked or self.assumed:
            values, shares = self.distribution
            mean = values @ shares
            low, high = self.extremes
            axis, count = self.assumed or (None, 1)
            return ChannelStats(axis, *np.outer([low, high, mean, np.square(values - mean) @ shares], np.ones(count)))
        recorded = [(t.channel_min, t.channel_max, t.channel_mean, t.channel_std) for t in self.tensors]
        low, high, mean, deviation = np.nan_to_num(np.array(recorded, np.float64)).swapaxes(0, 1)
        axis = self.tensors[0].channel_axis or 0
        axis -= self.rank if self.rank and axis >= 0 else 0
        return ChannelStats(axis, low.min(0), high.max(0), mean.mean(0), np.square(deviation).mean(0) + mean.var(0))

    def along(self, axis: int | None, count: int) -> ChannelStats | None:
        """`channels`, if they are so many and lie along this axis."""
        channels = self.channels
        return (
            channels
            if axis is not None and (channels.axis, len(channels)) == (axis, count) and not self.assumed
            else None
        )

    @property
    def power(self) -> float:
        """The mean square."""
        return float(self.channels.power.mean())

    @property
    def variance(self) -> float:
        """About the mean of all its values."""
        return float(self.channels.variance.mean() + self.channels.mean.var())

    def mapped(self, shift: Floats | float, scale: Floats | float) -> "Observed":
        """That of `(x - shift) / scale`."""
        mapped = replace(self, shift=self.shift + shift * self.scale, scale=self.scale * scale)
        # What is known of the source still holds, and smoothing tries many scales.
        vars(mapped).update({name: value for name, value in vars(self).items() if name in _OF_THE_SOURCE})
        return mapped

    @property
    def is_mapped(self) -> bool:
        """Whether its values differ from the source's."""
        return bool(np.ndim(self.scale) or np.ndim(self.shift))


def observe(
    graph: ModelGraph, shapes: Shapes, index: Index, by_name: Mapping[str, list[Tensor]]
) -> dict[str, Observed]:
    """By the names that tensors have in `graph`, which was prepared from `index`. `by_name` has those of the file."""
    ranks = _ranks(graph, shapes)
    recorded: dict[str, list[Tensor]] = {}
    for entry in index.entries:
        named = [tensor for tensor in by_name.get(entry.name, []) if tensor.min is not None]
        # Calls of one function, and sibling branches, use the same names.
        own = [tensor for tensor in named if tensor.key._replace(model=0) == entry.key._replace(model=0)]
        recorded.setdefault(entry.value, []).extend(own or named)
    names = [name for body in graph.graphs() for name in body.inputs]
    names += [name for node in graph.nodes() for name in node.outputs if name]
    found = {}
    for name in names:
        source = next((each for each in (name, *graph.aliases.get(name, ())) if recorded.get(each)), None)
        if source is not None:
            found[name] = Observed(list(dict.fromkeys(recorded[source])), source, ranks.get(name))
    return found


def _ranks(graph: ModelGraph, shapes: Shapes) -> dict[str, int]:
    """How many axes each tensor has. Where shape inference gave up, a convolution or a Gemm tells again."""
    ranks = {name: len(shape) for name, shape in shapes.items()}
    for node in graph.nodes():
        computed = graph.computed(node)
        if node.operator in operators.CONVOLUTIONS | operators.GEMMS and node.inputs[1] in graph.constants:
            ranks[node.inputs[0]] = ranks[node.outputs[0]] = graph.constants[node.inputs[1]].ndim
        elif node.operator in _SAME_RANK and computed and computed[0] in ranks:
            ranks.setdefault(node.outputs[0], max(ranks.get(name, 0) for name in computed))
    return ranks
