"""The gains that have been found so far, on the way back from the outputs."""

from collections.abc import Mapping
from functools import lru_cache
from typing import Final

import numpy as np

from calib.core.histogram import Floats
from calib.exec.graph.nodes import Node
from calib.quant.graph.model import ModelGraph
from calib.quant.graph.observed import ChannelStats, Observed
from calib.quant.graph.proto import Shapes
from calib.quant.sensitivity import curves

WHITE: Final = 0
COHERENT: Final = 1
Gain = Floats
"""(2, channels): the noise at the outputs, as a share of their variance, for noise of variance 1 in one channel.

Row `WHITE` is for noise that is independent at each position, and row `COHERENT` for noise that is the same at all of
them, as a bias is. Pooling averages away only the first.
"""
_LARGEST = 1e60


class Flow:
    """A tensor's gain is the sum of what its readers hand back."""

    def __init__(self, graph: ModelGraph, shapes: Shapes, observed: Mapping[str, Observed]) -> None:
        self.graph, self.shapes, self.observed = graph, shapes, observed
        self.curves = curves.trace(graph, observed)
        self.channel_means = lru_cache(2)(curves.channel_means)
        """Each step of an activation function asks about the same tensor."""
        self.passed: dict[str, Gain] = {}
        """What goes on to the tensor's own inputs."""
        self.kept: dict[str, Gain] = {}
        """What holds for noise on the tensor itself, and has reached its inputs by a more exact way."""
        self.weight_peaks: dict[tuple[Node, int], Floats] = {}
        """The largest weight of each output channel, by operation and input, noted while the weights were loaded."""

    def channels(self, name: str) -> ChannelStats | None:
        """None for a tensor that was not recorded, such as a sequence."""
        return self.observed[name].channels if name in self.observed else None

    def width(self, name: str) -> int:
        """How many channels a tensor's gain has."""
        return len(self.observed[name].channels) if name in self.observed else 1

    def aligned(self, a: str, b: str) -> bool:
        """Whether two tensors have their channels along the same axis."""
        first, second = self.channels(a), self.channels(b)
        return bool(first and second and len(first) == len(second) and first.axis == second.axis)

    def ratio(self, a: str, b: str) -> float:
        """How many values `a` holds for each of `b`."""
        known = a in self.observed and b in self.observed
        return self.observed[a].count / self.observed[b].count if known else 1.0

    def total(self, name: str) -> Gain:
        """All of a tensor's gain."""
        nothing = np.zeros((2, self.width(name)))
        return self.passed.get(name, nothing) + self.kept.get(name, nothing)

    def add(self, name: str, gain: Gain, like: str | None = None, *, keep: bool = False) -> None:
        """Hand a gain to a tensor. It is by that tensor's channels, or else by those of `like`."""
        if not name or name in self.graph.constants:
            return
        if gain.shape[1] != self.width(name) or (like is not None and not self.aligned(name, like)):
            gain = spread(gain, self.width(name))
        store = self.kept if keep else self.passed
        store[name] = np.nan_to_num(gain + store.get(name, 0.0)).clip(0, _LARGEST)


def spread(gain: Gain, channels: int) -> Gain:
    """The same gain in all, shared evenly between so many channels."""
    return np.repeat(gain.sum(1, keepdims=True) / channels, channels, axis=1)


def through(gain: Gain, mean: Floats | float, power: Floats | float) -> Gain:
    """The gain before a factor that varies by position, and has this mean and this mean square.

    Coherent noise stays so as far as the factor is the same everywhere, and the rest of it turns white.
    """
    steady = np.minimum(np.square(mean), power)
    return np.array([gain[WHITE] * power, gain[COHERENT] * steady + gain[WHITE] * (power - steady)])
