"""For 4-bit weights, as in AWQ: enlarge those that meet loud channels, so that they get finer steps than their block.

The input is divided by the same scale: in the normalization or the layer before if possible, and else by a Mul.
"""

import numpy as np

from calib.core.histogram import Floats
from calib.quant.graph import layers
from calib.quant.graph.layers import Layer
from calib.quant.passes.regions import Region, Regions
from calib.quant.plan import QuantPlan

STRENGTH = 0.3
"""The scale is (the input's RMS / the weights' RMS) to this power. On SmolLM2, 0.4 and 0.5 do a little worse."""
WORTHWHILE = 0.95
"""The share of the predicted error that may remain."""
_FLOOR = 0.01
"""No channel counts as quieter than this share of the median power: it may wake on other data."""
_OUTPUTS = 1024
"""The weights' sizes are taken from about so many of a layer's outputs."""


def run(plan: QuantPlan) -> None:
    """Rewrite the plan's graph."""
    waiting = [layer for layer, decided in plan.layers.items() if decided.block_bits == 4]
    if not waiting:
        return
    regions, done = Regions(plan), set[Layer]()
    for layer in waiting:
        if layer in done or input_power(plan, [layer]) is None:
            continue
        region = regions.find(layer.input, layer.input_axis, layer.inputs, True)
        if region.entries or region.exits or not _is_blocked(plan, region):
            region = regions.find(layer.input, layer.input_axis, layer.inputs, False)
        done.update(region.sinks)
        if _is_blocked(plan, region) and (scale := _scale(plan, region.sinks)) is not None:
            regions.rescale(region, scale)
            for each in region.sinks:
                plan.update(each, smoothed=True)
    plan.graph.prune()


def input_power(plan: QuantPlan, sharing: list[Layer]) -> Floats | None:
    """The mean square of each input channel, over those of these layers for which it was recorded."""
    profiles = [(plan.profiles[each.input], each) for each in sharing if each.input in plan.profiles]
    found = [profile.observed.along(each.input_axis, each.inputs) for profile, each in profiles]
    if not (powers := [channels.power for channels in found if channels]):
        return None
    power = np.mean(powers, axis=0)
    return np.asarray(_floored(power)) if np.isfinite(power).all() else None


def _is_blocked(plan: QuantPlan, region: Region) -> bool:
    return bool(region.sinks) and all(plan.layers[layer].block_bits for layer in region.sinks)


def _scale(plan: QuantPlan, sinks: list[Layer]) -> Floats | None:
    """A block's error is about its weights' mean square times its inputs'. None if that would not fall enough."""
    power, size = input_power(plan, sinks), plan.config.block_size
    assert power is not None
    squares = _floored(np.mean([_weight_power(first) for first, *_ in layers.by_weight(sinks)], axis=0))
    scale = (power / squares) ** (STRENGTH / 2)
    scale /= np.exp(np.log(scale).mean())
    starts = np.arange(0, len(scale), size)
    before, after = (
        np.add.reduceat(power / each, starts) @ np.add.reduceat(squares * each, starts) for each in (1, scale**2)
    )
    return np.asarray(scale) if after < WORTHWHILE * before else None


def _weight_power(layer: Layer) -> Floats:
    """For each input channel. Every output counts alike, since each has scales of its own."""
    matrix = layer.weight.load().swapaxes(0, layer.axes.weight_input)
    squares = np.square(matrix[:, :: -(-layer.outputs // _OUTPUTS)], dtype=np.float32)
    return np.asarray(squares @ (1 / (squares.mean(0) + 1e-30)) / squares.shape[1], np.float64)


def _floored(power: Floats) -> Floats:
    return np.asarray(power + (_FLOOR * (np.median(power) or power.mean()) or 1.0))
