"""Turn a recipe into a smoothed float network and its ranges."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from calib.core.dump import Tensor
from calib.core.histogram import Floats
from calib.core.ranges import Range, choose
from calib.quant import layers, placing, saturation, selecting
from calib.quant.layers import Layer
from calib.quant.network import Array, Network
from calib.quant.observed import Channels
from calib.quant.smoothing import Smoother
from calib.quant.subject import Subject
from calib.quant.targets import Target

LEAST_VALUES = 128
"""A channel's range is not trusted on fewer."""


@dataclass(frozen=True)
class Recipe:
    """The choices that a search can vary."""

    method: str | None = None
    """By default mse around convolutions, and minmax elsewhere: a transformer's outliers carry its meaning."""
    parameters: Mapping[str, Any] = field(default_factory=dict)
    strength: float = 1.0
    """The strongest smoothing that any layer may get."""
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
        return replace(
            self, layers=kept, tables=self.tables - names, floats=self.floats | dict.fromkeys(sorted(names), why)
        )


def draft(subject: Subject, recipe: Recipe) -> Draft:
    """Choose the ranges, and smooth."""
    observed, target = subject.observed, subject.target
    network, chosen = layers.copied(subject.network, subject.layers)
    placement = placing.place(network, chosen, target, subject.usable)
    multiplied = {layer.input for layer in chosen if not layer.convolves} | selecting.pooled(network)
    ranges, histograms = {}, subject.has_histograms
    for name in placement.readers:
        method = recipe.method or ("minmax" if name in multiplied or not histograms else "mse")
        ranges[name] = observed[name].range(partial(_range, method, recipe.parameters, target))
    readers = network.readers()
    for name in placement.grids.keys() & ranges.keys():
        ranges[name] = saturation.narrowed(network, readers, name, ranges[name])
    channels = _channels(subject, recipe.measured)
    ratios: dict[str, float] = {}
    if recipe.strength:
        few = {name for name, known in channels.items() if observed[name].count < LEAST_VALUES * len(known.low)}
        untouched = selecting.pooled(network) | few
        shapes = dict(subject.shapes)
        ratios = Smoother(
            network, chosen, placement, shapes, untouched, ranges, channels, target, recipe.strength
        ).run()
    network.prune()
    disparities = selecting.disparities(subject.network, observed)
    joined = {
        layer.name
        for layer in subject.layers
        if disparities.get(layer.input, 1) / ratios.get(layer.name, 1) > selecting.MOST_DISPARITY
    }
    smoothed = {old.name for old, new in zip(subject.layers, chosen, strict=True) if old.input != new.input}
    whole = Draft(subject, network, chosen, ranges, channels, smoothed, {}, subject.tables)
    return whole.without(joined, "since the input joins values of very different scales")


def _range(method: str, parameters: Mapping[str, Any], target: Target, tensor: Tensor) -> Range:
    return choose(tensor, method, bits=target.bits, symmetric=target.symmetric, **parameters)


def _channels(subject: Subject, measured: Mapping[str, Channels]) -> dict[str, Channels]:
    found = dict(measured)
    for layer in subject.layers:
        recorded = layer.channel_axis and subject.observed[layer.input].channels(layer.channel_axis, layer.channels)
        known = found.get(layer.input)
        if recorded and not known:
            found[layer.input] = recorded
        elif recorded and known and len(known.low) == layer.channels:
            low, high = np.minimum(known.low, recorded.low), np.maximum(known.high, recorded.high)
            found[layer.input] = replace(known, low=low, high=high)
    return found
