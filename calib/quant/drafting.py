"""Turn a recipe into a smoothed float network and its ranges."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

from calib.core.histogram import Floats
from calib.core.ranges import Range, choose
from calib.quant import layers, placing, saturation, selecting
from calib.quant.layers import Layer
from calib.quant.network import Array, Network
from calib.quant.observed import Channels
from calib.quant.smoothing import Smoother
from calib.quant.subject import Subject

LEAST_VALUES = 128
"""A channel's range is not trusted on fewer."""


@dataclass(frozen=True)
class Recipe:
    """The choices that a search can vary."""

    method: str = "minmax"
    parameters: Mapping[str, Any] = field(default_factory=dict)
    caution: float | None = 0.25
    """See `Smoother.caution`. None turns smoothing off."""
    measured: Mapping[str, Channels] = field(default_factory=dict)
    """What data showed of the tensors' channels."""


class Fit(NamedTuple):
    """One layer's weights and bias, fitted to data."""

    kernel: Array
    """On the grid of `scales`."""
    scales: Array
    bias: Floats
    """To add to the layer's own."""


@dataclass(frozen=True)
class Draft:
    """All that the quantizer is told. `network` still computes what the user's model does."""

    subject: Subject
    network: Network
    layers: list[Layer]
    """Those to quantize."""
    ranges: dict[str, Range]
    channels: dict[str, Channels]
    smoothed: set[str]
    floats: dict[str, str]
    """Why each other layer of the subject stays in float."""
    tables: set[str]
    corrects_bias: bool = True
    fits: Mapping[str, Fit] = field(default_factory=dict)

    def without(self, names: set[str], why: str) -> "Draft":
        """With these layers and tables in float."""
        kept = [layer for layer in self.layers if layer.name not in names]
        return replace(self, layers=kept, tables=self.tables - names, floats=self.floats | dict.fromkeys(names, why))


def draft(subject: Subject, recipe: Recipe) -> Draft:
    """Choose the ranges, and smooth."""
    observed, target = subject.observed, subject.target
    network, chosen = layers.copied(subject.network, subject.layers)
    placement = placing.place(network, chosen, target, subject.usable)
    options = {"bits": target.bits, **recipe.parameters}
    ranges = {name: observed[name].range(lambda t: choose(t, recipe.method, **options)) for name in placement.readers}
    readers = network.readers()
    for name in placement.grids.keys() & ranges.keys():
        ranges[name] = saturation.narrowed(network, readers, name, ranges[name])
    channels = _channels(subject, recipe.measured)
    ratios: dict[str, float] = {}
    if recipe.caution is not None:
        few = {name for name, known in channels.items() if observed[name].count < LEAST_VALUES * len(known.low)}
        untouched = selecting.pooled(network) | few
        shapes = dict(subject.shapes)
        ratios = Smoother(network, chosen, placement, shapes, untouched, ranges, channels, target, recipe.caution).run()
    disparities = selecting.disparities(subject.network, observed)
    joined = {
        layer.name
        for layer in subject.layers
        if disparities.get(layer.input, 1) / ratios.get(layer.name, 1) > selecting.MOST_DISPARITY
    }
    smoothed = {old.name for old, new in zip(subject.layers, chosen, strict=True) if old.input != new.input}
    whole = Draft(subject, network, chosen, ranges, channels, smoothed, {}, subject.tables)
    return whole.without(joined, "since the input joins values of very different scales")


def _channels(subject: Subject, measured: Mapping[str, Channels]) -> dict[str, Channels]:
    found = dict(measured)
    for layer in subject.layers:
        recorded = layer.channel_axis and subject.observed[layer.input].channels(layer.channel_axis, layer.channels)
        if recorded and layer.input not in found:
            found[layer.input] = recorded
    return found
