"""Predict the noise that rounding adds to a region's layers, for any scale and shift of its channels."""

from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np

from calib.core.histogram import Floats
from calib.core.ranges import Range
from calib.quant.layers import Layer
from calib.quant.network import Array, peaks
from calib.quant.observed import Channels
from calib.quant.regions import Region
from calib.quant.targets import Target

_OUTPUTS = 128
"""A layer's outputs are stood for by this many with the largest weights, and as many of the rest."""
_UNCORRECTED = 0.25
"""The share of the weights' error on the mean input that outlasts bias correction, since the mean is not exact."""


@dataclass(frozen=True)
class _Reader:
    """Something that takes values out of the region. One that is no layer has no `peaks`."""

    rounded: set[str]
    """The tensors whose noise reaches it."""
    gains: Floats
    channels: Channels
    peaks: Array | None = None
    """(groups, outputs, inputs): the largest magnitude over the taps."""
    weight: float = 0.0


class Noise:
    """`bounds` holds the region's rounded tensors, and `channels` those that its layers and seams read.

    `onward` holds the `gains` beyond a seam, where they are known.
    """

    def __init__(
        self,
        region: Region,
        layers: list[Layer],
        bounds: Mapping[str, Channels],
        channels: Mapping[str, Channels],
        onward: Mapping[str, Floats],
        target: Target,
    ) -> None:
        self._bounds, self._target = bounds, target
        reaching = {name: {name} & bounds.keys() for name in region.tensors}
        for node in region.passing:
            reaching[node.outputs[0]].update(*(reaching.get(name, ()) for name in node.inputs))
        self._readers = [_layer(layer, reaching[layer.input], channels[layer.input]) for layer in layers]
        for name in region.exits:
            if known := channels.get(name):
                even = np.full(region.count, 1 / (known.variance.sum() or 1))
                self._readers.append(_Reader(reaching[name], onward.get(name, even), known))

    @property
    def weight_peaks(self) -> Floats:
        """For each channel, the most of an output's range that its weights take up."""
        known = [reader.peaks for reader in self._readers if reader.peaks is not None]
        shares = [(each / each.max(2, keepdims=True).clip(1e-30)).max(1).reshape(-1) for each in known]
        return np.asarray(np.max(shares, axis=0) if shares else 1.0, np.float64)

    def __call__(self, shift: Floats, scale: Floats) -> float:
        """The sum of the readers' noise, each as a share of its signal."""
        steps = {name: self._target.step(*span(each.mapped(shift, scale))) for name, each in self._bounds.items()}
        total = 0.0
        for reader in self._readers:
            total += sum(steps[name] ** 2 for name in reader.rounded) * float(reader.gains @ np.square(scale))
            if reader.peaks is not None:
                groups, known = len(reader.peaks), reader.channels.mapped(shift, scale)
                largest = (reader.peaks * scale.reshape(groups, 1, -1).astype(np.float32)).max(2)
                powers = (known.variance + _UNCORRECTED * np.square(known.mean)).reshape(groups, -1).sum(1)
                total += reader.weight * float(np.square(largest).sum(1) @ powers) / self._target.weight_limit**2
        return total / 12


def gains(layers: list[Layer], channels: Mapping[str, Channels]) -> dict[str, Floats]:
    """For each channel of a layer's input, the share of the output's power that a unit of variance there gives."""
    return {
        layer.input: _layer(layer, set(), channels[layer.input]).gains
        for layer in layers
        if layer.convolves and layer.input in channels and len(channels[layer.input].low) == layer.channels
    }


def span(channels: Channels) -> Range:
    """The range that holds every channel."""
    return float(channels.low.min()), float(channels.high.max())


def _layer(layer: Layer, rounded: set[str], channels: Channels) -> _Reader:
    kernel = _representatives(layer.kernel)
    energies = np.einsum("goit,goit->gi", kernel, kernel, dtype=np.float64).reshape(-1)
    signal = float(energies @ channels.variance) or 1.0
    largest = np.abs(np.ascontiguousarray(kernel.transpose(3, 0, 1, 2))).max(0)
    return _Reader(rounded, energies / signal, channels, largest, kernel.shape[3] / signal)


def _representatives(kernel: Array) -> Array:
    """Fewer outputs with the same noise. A few with very large weights often hold most of it."""
    if kernel.shape[1] <= 2 * _OUTPUTS:
        return kernel
    order = np.argsort(-peaks(kernel, 1))
    rest = order[_OUTPUTS:]
    some = rest[np.linspace(0, len(rest) - 1, 2 * _OUTPUTS + 1).astype(int)[1::2]]
    return np.hstack([kernel[:, order[:_OUTPUTS]], kernel[:, some] * np.float32(np.sqrt(len(rest) / _OUTPUTS))])
