"""The price of a rounding: the noise that it adds to the model's outputs, as a share of their variance."""

from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np

from calib.core.histogram import Floats
from calib.core.ranges import Grid, Range
from calib.quant.graph.constant import peaks
from calib.quant.graph.layers import Layer
from calib.quant.graph.observed import ChannelStats, Observed
from calib.quant.sensitivity.flow import COHERENT, WHITE, Gain, spread

TAIL, POOLED_TAIL = 0.2, 0.35
"""New data passes a channel's recorded extreme by about this share of the way from its mean, where it does.

The second is for a channel that has only one value in a sample.
"""
CAUTION, ONE_SIDED_CAUTION = 0.15, 0.4
"""A narrow channel's tail is lengthened towards a typical one's by this power of their ratio.

After an activation function, it is often narrow only because its feature has hardly come up yet.
"""
CLUSTER = 10.0
"""A clipped value has neighbours that are clipped the same way. Together they harm so many times as much."""
FLAT_SHARE = 0.005
"""The share of a rounding error that is coherent even so, as in the plain parts of a picture."""
SLOW_SHARE = 0.5
"""The share of a channel's variance that differs between samples and hardly within one."""
UNCORRECTED = 0.1
"""The share of the weights' error on the mean input that outlasts bias correction."""
DYNAMIC_PEAK = 3.0
"""In standard deviations, how far the widest channel of a typical row reaches."""
_HEADROOMS = np.array([-3, -2, -1.4, -0.8, -0.4, 0, 0.5, 1, 2, 3, 4.5, 6.5, 9, 14])[:, None]
"""Ranges are tried that reach so many tails past the recorded extremes."""


@dataclass(frozen=True)
class Tails:
    """How far each channel reaches on new data. The chance of passing `high` by x falls as exp(-x / above)."""

    low: Floats
    high: Floats
    below: Floats
    above: Floats

    def mapped(self, shift: Floats | float, scale: Floats | float) -> "Tails":
        """Those of `(x - shift) / scale`."""
        return Tails((self.low - shift) / scale, (self.high - shift) / scale, self.below / scale, self.above / scale)

    def reach(self, tails: Floats | float) -> tuple[Floats, Floats]:
        """Each channel's extremes, moved outwards by so many tails."""
        return self.low - tails * self.below, self.high + tails * self.above


@dataclass(frozen=True, eq=False)
class Profile:
    """A tensor's values, and how much each of its channels matters."""

    observed: Observed
    gain: Gain
    exposed: bool
    """Whether a single value can decide an output. Then no recorded value is clipped: the peaks may be the answer."""
    limits: Range
    """Values of the recorded tensor beyond these need no levels: they make no difference, or the user said so."""
    fixed: bool = False
    """Whether the user said so."""
    inherited: Floats | None = None
    """(2, channels): for the result of an activation function, the tails that follow from those of its input."""

    @property
    def channels(self) -> ChannelStats:
        """Their moments and extremes."""
        return self.observed.channels

    def by_channel(self, axis: int, count: int) -> "Profile":
        """With these channels. If they were not recorded, each is taken to be like the whole tensor."""
        if self.observed.along(axis, count):
            return self
        return replace(self, observed=replace(self.observed, assumed=(axis, count)), gain=spread(self.gain, count))

    def mapped(self, shift: Floats | float, scale: Floats | float) -> "Profile":
        """That of `(x - shift) / scale`, where the model later undoes this."""
        mapped = replace(self, observed=self.observed.mapped(shift, scale), gain=self.gain * np.square(scale))
        mapped.__dict__["tails"] = self.tails.mapped(shift, scale)
        return mapped

    @cached_property
    def tails(self) -> Tails:
        """From each channel's spread. They vanish where the samples show a bound, as after a Relu or a Sigmoid."""
        channels = self.observed.source_channels
        extremes = np.concatenate([each.per_sample for each in self.observed.real])
        reaches = np.array([channels.mean - channels.low, channels.high - channels.mean]).clip(0)
        typical = np.quantile(reaches, 0.75, axis=1)
        share = TAIL if self.observed.size > 2 * len(channels) else POOLED_TAIL
        lengths = []
        for side, (sign, ends) in enumerate(((-1, channels.low), (1, channels.high))):
            one_sided = typical[side] > 2 * typical[1 - side]
            reach = reaches[side].clip(typical[side] / (50 if one_sided else 1e6) + 1e-300)
            own = share * reach * (typical[side] / reach).clip(1) ** (ONE_SIDED_CAUTION if one_sided else CAUTION)
            if self.inherited is not None and self.inherited.shape == reaches.shape:
                own = np.maximum(own, self.inherited[side])
            room = (sign * ends).max() - sign * ends
            own = np.minimum(own, room / 3 + 2 * _excess(sign * extremes[:, side], own.max()))
            lengths.append(np.minimum(own, (sign * (self.limits[side] - ends)).clip(0) / 4))
        tails = Tails(channels.low.clip(*self.limits), channels.high.clip(*self.limits), *lengths)
        return tails.mapped(self.observed.shift, self.observed.scale)

    @property
    def values_per_channel(self) -> float:
        """How many were recorded."""
        return self.observed.count / len(self.channels)

    def rounding_harm(self, steps: Floats | float) -> Floats:
        """For each distance between levels. `steps` is a number or a column."""
        channels, noise = self.channels, np.square(steps) / 12
        # A channel that hardly moves by a step is rounded the same way throughout.
        coherent = FLAT_SHARE + np.square(noise / (noise + channels.variance + 1e-300))
        gain = self.gain[WHITE] + coherent * (self.gain[COHERENT] - self.gain[WHITE]).clip(0)
        return np.asarray((np.minimum(noise, channels.power) * gain).sum(-1))

    def clipping_harm(self, lows: Floats | float, highs: Floats | float) -> Floats:
        """For each range, on new data. The ends are numbers or columns."""
        tails, floor = self.tails, 1e-5 * (self.tails.high.max() - self.tails.low.min()) + 1e-30
        chance = 2 * min(CLUSTER, 1.5 * self.observed.size / len(self.channels)) / self.values_per_channel
        errors = 0.0
        for beyond, tail in ((lows - tails.low, tails.below + floor), (tails.high - highs, tails.above + floor)):
            # At worst, every value lies at the extreme.
            worst = np.square(np.maximum(beyond, 0) + tail)
            errors += np.minimum(chance * np.square(tail) * np.exp(np.clip(beyond / tail, -50, 50)), worst)
        return np.asarray(errors @ self.gain[WHITE])

    def harm(self, low: float, high: float, grid: Grid) -> float:
        """Of rounding to a range."""
        return float(self.rounding_harm(grid.encode(low, high)[0]) + self.clipping_harm(*grid.fit(low, high)))

    def best_range(self, grid: Grid) -> tuple[Range, float]:
        """The range that harms least, and its harm. It may clip a thin tail, or leave room for new data."""
        if self.fixed and not self.observed.is_mapped:
            return self.limits, self.harm(*self.limits, grid)
        lows, highs = self.tails.reach(_HEADROOMS[_HEADROOMS[:, 0] >= 0] if self.exposed else _HEADROOMS)
        lows, highs = lows.min(1, keepdims=True).clip(max=0), highs.max(1, keepdims=True).clip(0)
        if grid.symmetric:
            lows, highs = np.minimum(lows, -highs), np.maximum(highs, -lows)
        harms = self.rounding_harm((highs - lows) / grid.steps) + self.clipping_harm(lows, highs)
        # Where nothing is known to harm, as for a tensor that only a cache holds, the recorded range serves.
        best = int(np.lexsort((np.abs(_HEADROOMS[-len(harms) :, 0]), harms))[0])
        return (lows[best].item(), highs[best].item()), float(harms[best])

    def dynamic_harm(self, grid: Grid) -> float:
        """Of rounding each row to its own peak, which clips nothing."""
        channels = self.channels
        reach = np.abs(channels.mean) + DYNAMIC_PEAK * np.sqrt(channels.variance)
        peak = np.minimum(reach, np.maximum(-channels.low, channels.high)).max()
        return float(self.rounding_harm(peak * (2 if channels.low.min() < 0 else 1) / grid.steps))


def _excess(maxima: Floats, unknown: float) -> float:
    """By how much the largest few samples pass the next, on average: the length of an exponential tail."""
    top = np.sort(maxima)[-max(4, round(np.sqrt(len(maxima)))) - 1 :]
    return float((top[1:] - top[0]).mean()) if len(top) > 2 else unknown * bool(maxima.any())


def input_power(channels: ChannelStats, has_free_bias: bool) -> Floats:
    """(2, channels): the part of a layer's input through which its weights' error is white, and the coherent part."""
    steady = np.square(channels.mean) * (UNCORRECTED if has_free_bias else 1.0)
    return np.array([channels.variance * (1 - SLOW_SHARE), channels.variance * SLOW_SHARE + steady])


def weight_harm(
    layer: Layer, gain: Gain, source: Profile | None, result: Profile | None, known: Floats | None
) -> float:
    """Of rounding weights to 8 bits with a scale for each output. NaN if they are not all finite.

    `gain` is by the layer's output channels, and `known` holds the largest weight of each if that is at hand.
    """
    if layer.kind == "other" or layer.weight.dtype not in (np.float32, np.float16):
        return 0.0
    largest = peaks(layer.weight.load(), layer.summed_axes).astype(np.float64) if known is None else known
    if not np.isfinite(largest).all():
        return np.nan
    noise = np.square(largest / 127) / 12
    if layer.kind == "table":
        return float(gain[WHITE].sum() * noise.mean())
    if source is None or result is None or not np.any(largest):
        return 0.0
    if layer.kind == "recurrent" or layer.output_axis is None:
        # What the weights give stays inside the operator. Its noise is taken to stay the same share of the signal.
        squares = np.square(layer.weight.load(), dtype=np.float64)
        by_input = np.moveaxis(squares, layer.axes.weight_input, 0).reshape(layer.inputs, -1).mean(1)
        channels = source.observed.along(-1, layer.inputs) if layer.side == 1 else None
        # Where the input's channels were not recorded, the smallest weights are taken to meet the largest values.
        power = channels.power if channels else 1 / by_input.clip(by_input.max() * 1e-12 + 1e-300)
        return float(
            gain[WHITE].sum() * result.observed.variance * noise.mean() * power.sum() / (power @ by_input + 1e-300)
        )
    groups, channels = layer.axes.groups, source.observed.along(layer.input_axis, layer.inputs)
    if channels and layer.regular:
        powers = input_power(channels, layer.has_free_bias).reshape(2, groups, -1).sum(2)
        harm = ((gain * noise.reshape(-1)).reshape(2, groups, -1).sum(2) * powers).sum()
    else:
        powers = input_power(source.channels, layer.has_free_bias).mean(1) * layer.inputs / groups
        by_output = noise.reshape(-1) if noise.size == layer.outputs else noise.mean()
        harm = (gain * by_output).sum(1) @ powers
    return float(harm * layer.taps * layer.overlap)
