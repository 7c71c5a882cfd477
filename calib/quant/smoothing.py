"""Even out the channels of rounded tensors, and move the difference into the weights.

One range serves all of a tensor's channels, so a single wide channel coarsens the rest. For each region, the strength
is the one with the least predicted noise.
"""

from dataclasses import dataclass, field, replace
from itertools import product

import numpy as np

from calib.core.histogram import Floats
from calib.core.ranges import Range
from calib.quant import regions
from calib.quant.layers import Layer
from calib.quant.noise import Noise, span
from calib.quant.observed import Channels
from calib.quant.placing import Placement
from calib.quant.regions import Region, Survey
from calib.quant.targets import Target

STRENGTHS = (0.25, 0.5, 0.65, 0.8, 0.9, 1.0)
MOST_GAIN = 16.0
"""No channel is taken to be narrower than this part of a typical wide one: it may wake on other data."""
CAUTION = 0.25
"""A narrow channel is widened towards a typical one by this power of their ratio."""
HEADROOM = 1.2
"""Once smoothed, every channel reaches the end of the range, and on new data some of them would pass it."""
WORTH_FOLDING, WORTH_A_SEAM = 0.95, 0.7
"""The share of the noise that may remain, for a change that is free and for one that adds operations."""
FAINT = 2e-4
"""Less noise than this share of a layer's signal is not worth slowing a convolutional network for."""


@dataclass
class Smoother:
    """Rewrites the survey's network, and adds the tensors that it makes to `ranges` and `channels`."""

    survey: Survey
    layers: list[Layer]
    """Those that will be quantized."""
    placement: Placement
    ranges: dict[str, Range]
    channels: dict[str, Channels]
    gains: dict[str, Floats]
    """See `noise.gains`."""
    target: Target
    strength: float
    """The most that is tried."""
    unshifted: set[str]
    """Layers whose input must keep its zero."""
    tried: set[str] = field(default_factory=set)

    def run(self) -> dict[str, float]:
        """Give, for each layer that was smoothed, the ratio of its largest scale to its least."""
        ratios: dict[str, float] = {}
        seeds = [(layer.input, layer.channel_axis, layer.channels) for layer in self.layers]
        outputs = [name for name in self.placement.grids if name in self.channels]
        seeds += [(name, 1 - len(self.survey.shapes.get(name, ())), len(self.channels[name].low)) for name in outputs]
        done: set[str] = set()
        for name, axis, count in seeds:
            if axis is None or axis >= 0 or name in done or name in self.survey.untouched or name not in self.channels:
                continue
            for region in self._regions(name, axis, count):
                if (scale := self._smooth(region)) is not None:
                    done.update(region.tensors)
                    ratios |= dict.fromkeys((layer.name for layer in region.sinks), float(scale.max() / scale.min()))
                    self.survey = Survey(self.survey.network, self.survey.shapes, self.survey.untouched)
                    break
            done.add(name)
        return ratios

    def _regions(self, name: str, axis: int, count: int) -> list[Region]:
        closed, local = (self.survey.region(name, axis, count, reach) for reach in (True, False))
        found = []
        # A transformer's residual stream is float, so there is nothing to gain from scaling it.
        needed = name in self.placement.grids or not (closed.entries or closed.exits)
        if needed and self.tried.isdisjoint(closed.tensors):
            self.tried.update(closed.tensors)
            found.append(closed)
        if local.sinks and name not in self.placement.grids:
            found.append(local)
        # To scale what is already rounded would only round it again.
        return [region for region in found if self.placement.grids.keys().isdisjoint(region.entries)]

    def _smooth(self, region: Region) -> Floats | None:
        quantized = {layer.node for layer in self.layers}
        sinks = [layer for layer in region.sinks if layer.node in quantized]
        inputs = {layer.input for layer in sinks}
        if not all(name in self.channels and len(self.channels[name].low) == region.count for name in inputs):
            return None
        rounded = [name for name in region.tensors if name in inputs or self.placement.grids.get(name) == name]
        bounds = {name: self._bounds(region, name) for name in rounded}
        noise = Noise(region, sinks, bounds, self.channels, self.gains, self.target)
        home = regions.shifter(self.survey, region) if region.sinks else None
        seams = any(name not in self.survey.untouched for name in (*region.entries, *region.exits))
        nothing = np.zeros(region.count)
        plain = noise(nothing, nothing + 1)
        # Between integer convolutions, a pass over a tensor in float costs as much as a layer does.
        least = min(plain * WORTH_A_SEAM, plain - FAINT * (region.axis != -1)) if seams else plain * WORTH_FOLDING
        best = None
        shifts = [(nothing, 1.0)]
        if self._may_shift(region, rounded, home):
            free = home and all(layer.has_free_bias for layer in region.sinks)
            [only] = bounds.values()
            shifts.append(((only.low + only.high) / 2, WORTH_FOLDING if free else WORTH_A_SEAM))
        peaks = noise.weight_peaks.clip(1 / MOST_GAIN)
        for shift, worth in shifts:
            sizes = _sizes([each.mapped(shift, 1.0) for each in bounds.values()])
            for strength, balance in product([each for each in STRENGTHS if each <= self.strength], (0, 1)):
                scale = sizes**strength / peaks ** (balance * (1 - strength))
                if (found := noise(shift, scale) / worth) < least:
                    best, least = (shift, scale), found
        if best is None:
            return None
        shift, scale = best[0], best[1] / np.median(best[1])
        names = regions.rescale(self.survey, region, scale)
        self.survey.shapes |= {new: self.survey.shapes[old] for old, new in names.items() if old in self.survey.shapes}
        if shift.any():
            names[rounded[0]] = regions.shift(self.survey, region, home, shift / scale)
        self.ranges |= {names[name]: span(each.mapped(shift, scale)) for name, each in bounds.items()}
        self.channels |= {names[name]: self.channels[name].mapped(shift, scale) for name in inputs}
        return np.asarray(scale)

    def _may_shift(self, region: Region, rounded: list[str], home: object) -> bool:
        if len(rounded) != 1 or {layer.input for layer in region.sinks} != set(rounded):
            return False
        exact = all(layer.takes_bias and not layer.pads and layer.name not in self.unshifted for layer in region.sinks)
        return exact and (home is not None or rounded[0] not in self.placement.grids)

    def _bounds(self, region: Region, name: str) -> Channels:
        """How far each channel must reach, on data that was not recorded too."""
        low, high = self.ranges[name]
        readers = self.survey.readers[name]
        pooled = len(readers) == 1 and readers[0].operator == "MaxPool"
        known = self.channels.get(name) or (self.channels.get(readers[0].outputs[0]) if pooled else None)
        if known is None or len(known.low) != region.count:
            zeros = np.zeros(region.count)
            return Channels(zeros + low, zeros + high, zeros, zeros)
        known = known.within(low, high)
        widths = known.high - known.low
        typical = float(np.quantile(widths, 0.9)) or (high - low) or 1.0
        floored = widths.clip(typical / MOST_GAIN)
        extra = floored * (typical / floored).clip(1) ** CAUTION * HEADROOM - widths
        # A channel that lies against an end of the range, as after a Relu, can grow only the other way.
        below = np.minimum(extra / 2, known.low - low)
        return replace(known, low=known.low - below, high=known.high + extra - below).within(low, high)


def _sizes(bounds: list[Channels]) -> Floats:
    """For each channel, the most of any tensor's range that it takes up."""
    sizes = [np.maximum(-each.low, each.high) for each in bounds]
    return np.asarray(np.max([each / (each.max() or 1) for each in sizes], axis=0).clip(1e-4))
