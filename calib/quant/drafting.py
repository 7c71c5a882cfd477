"""Turn a recipe into a smoothed float network and its ranges."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from calib.core.histogram import Floats
from calib.core.ranges import Range, choose
from calib.quant import curves, layers, levelling, noise, placing, selecting
from calib.quant.layers import Layer
from calib.quant.network import Array, Network
from calib.quant.observed import Channels
from calib.quant.regions import Survey
from calib.quant.smoothing import Smoother
from calib.quant.subject import Subject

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
    levelled: set[str]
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
    """Choose the ranges, smooth, and level."""
    observed, target = subject.observed, subject.target
    network, chosen = layers.copied(subject.network, subject.layers)
    uneven = _uneven(subject, chosen)
    levelled = {layer.name for group in uneven.values() for layer in group}
    placement = placing.place(network, chosen, target, subject.usable - uneven.keys() - levelled)
    pooled, channels = selecting.pooled(network), _channels(subject, recipe.measured)
    ranges = _ranges(subject, recipe, placement.readers, pooled)
    readers, gains = network.readers(), noise.gains(chosen, channels)
    for name in (name for name in ranges if name in placement.grids):
        if curve := curves.trace(network, readers, name, ranges[name]):
            ranges[name], result = curve.narrowed, curve.results[0]
            if result in gains and (known := channels.get(name) or curve.before(channels[result])):
                channels[name], gains[name] = known, gains[result]
    ratios: dict[str, float] = {}
    if recipe.strength:
        few = {name for name, known in channels.items() if observed[name].count < LEAST_VALUES * len(known.low)}
        survey = Survey(network, dict(subject.shapes), pooled | few)
        ratios = Smoother(survey, chosen, placement, ranges, channels, gains, target, recipe.strength, levelled).run()
    smoothed = {old.name for old, new in zip(subject.layers, chosen, strict=True) if old.input != new.input}
    for source, group in layers.by_input([layer for layer in chosen if layer.name in levelled]).items():
        name, whole = levelling.level(network, group, ranges.pop(source))
        ranges[name] = whole
    network.prune()
    disparities = selecting.disparities(subject.network, observed)
    joined = {
        layer.name
        for layer in subject.layers
        if disparities.get(layer.input, 1) / ratios.get(layer.name, 1) > selecting.MOST_DISPARITY
    }
    everything = Draft(subject, network, chosen, ranges, channels, smoothed, levelled, {}, subject.tables)
    return everything.without(joined, "since the input joins values of very different scales")


def _uneven(subject: Subject, chosen: list[Layer]) -> dict[str, list[Layer]]:
    """The tensors to level, with their layers."""
    return {
        name: group
        for name, group in layers.by_input(chosen).items()
        if all(layer.takes_bias and layer.channel_axis == group[0].channel_axis for layer in group)
        and subject.observed[name].quietness < levelling.QUIET
    }


def _ranges(subject: Subject, recipe: Recipe, names: Iterable[str], pooled: set[str]) -> dict[str, Range]:
    unclipped = {layer.input for layer in subject.layers if not layer.convolves} | pooled
    options = {"bits": subject.target.bits, "symmetric": subject.target.symmetric, **recipe.parameters}
    ranges, default = {}, "mse" if subject.has_histograms else "minmax"
    for name in names:
        method = recipe.method or ("minmax" if name in unclipped else default)
        ranges[name] = subject.observed[name].range(partial(choose, method=method, **options))
    return ranges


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
