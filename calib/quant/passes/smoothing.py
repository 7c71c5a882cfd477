"""SmoothQuant and cross-layer equalization: even out the channels of rounded tensors, at the expense of the weights.

One range serves all of a tensor's channels, so a single wide channel coarsens the rest. Each region gets the scales,
and where it is exact the shift, with the least predicted harm from its activations and its weights together.
"""

from itertools import product
from typing import NamedTuple
from weakref import WeakKeyDictionary

import numpy as np
import xxhash

from calib.core.encoding import Array
from calib.core.histogram import Floats
from calib.core.ranges import Grid
from calib.exec.graph.nodes import Node
from calib.quant.graph import layers
from calib.quant.graph.layers import Layer
from calib.quant.passes.regions import Region, Regions
from calib.quant.plan import QuantPlan
from calib.quant.sensitivity.flow import WHITE, spread
from calib.quant.sensitivity.harm import DYNAMIC_PEAK, Profile, input_power

STRENGTHS = (0.35, 0.6, 0.8, 1.0)
"""The powers of the channels' sizes that are tried as scales."""
WORTH_FOLDING, WORTH_A_SEAM = 0.9, 0.7
"""The share of the harm that may remain, for a change that is free and for one that adds operations."""
FAINT = 0.005
"""A seam must also remove this share of the harm that rounding all the weights does."""
WEIGHT_CAUTION = 3.0
"""The weights' harm counts so many times. Their errors repeat in every sample, and add up more than is predicted."""
SLACK = 0.02
"""No channel is scaled up past the point where it does this share of an average one's harm: it may wake on new data."""
UNEVEN_WEIGHTS = 1e-3
"""A layer that computes in float is smoothed only if that takes this much harm from its weights."""
HEADROOM_VALUES = 1e5
"""A channel needs about one tail of headroom when so many of its values were recorded, and more with fewer."""
_OUTPUTS = 48
"""A layer's outputs are stood for by this many that matter most, and as many of the rest."""
_priced: WeakKeyDictionary[Profile, dict[tuple[bytes, Grid, bool], float]] = WeakKeyDictionary()
"""Each tensor's harm under the scalings that were tried. Every later draft of a plan tries most of them again."""


def run(plan: QuantPlan) -> None:
    """Rewrite the plan's graph. Placement must be run again afterwards."""
    for sharing in layers.by_weight(plan.with_mode("weight-only")):
        if sharing[0].kind == "table" and sharing[0].weight.dtype == np.float32:
            _equalize_table(plan, sharing)
    smoother = _Smoother(plan)
    for name, edge in plan.edges.items():
        if edge.grid == name:
            smoother.smooth(name)
    for layer in plan.with_mode("weight-only"):
        if layer.regular and not plan.layers[layer].block_bits and plan.layers[layer].weight_harm > UNEVEN_WEIGHTS:
            smoother.equalize_weights(layer)
    plan.graph.prune()


def _equalize_table(plan: QuantPlan, sharing: list[Layer]) -> None:
    """Bring an embedding table's columns to one size, and restore them after the lookup.

    Each row has one scale, which a column that is large in every row would otherwise decide.
    """
    graph, table, name = sharing[0].graph, sharing[0].weight, sharing[0].weight_name
    rows = np.abs(table.load()[:: -(-table.shape[0] // 4096)])
    sizes = rows.mean(axis=0, dtype=np.float64).astype(np.float32)
    sizes = sizes.clip(np.median(sizes) / 16 or 1)
    if sizes.max() > 1.5 * np.median(sizes):
        equalized = graph.add_constant(name, table.scaled(1 / sizes))
        factors = graph.add_constant(f"{name}_columns", sizes)
        noise = np.square(sizes, dtype=np.float64) * np.square((rows / sizes).max(axis=1) / 127).mean() / 12
        for layer in sharing:
            if result := plan.profiles.get(layer.output):
                plan.update(layer, weight_harm=float(result.by_channel(-1, len(sizes)).gain[WHITE] @ noise))
            graph.set_input(layer.node, 0, equalized)
            graph.follow(layer.node, "equalized", "Mul", [factors])


class _WeightHarm:
    """The harm of rounding one layer's weights, for any scale and shift of its input."""

    def __init__(self, plan: QuantPlan, layer: Layer) -> None:
        self.layer, self.channels = layer, plan.profiles[layer.input].channels
        result = plan.profiles.get(layer.output)
        gain = result.gain if result else np.ones((2, 1))
        if not result or not result.observed.along(layer.output_axis, layer.outputs):
            gain = spread(gain, layer.outputs)
        kernel = layer.kernel(layer.weight.load())
        self.gain = gain.reshape(2, *kernel.shape[:2])
        if kernel.shape[1] > 2 * _OUTPUTS:
            order = np.argsort(-(self.gain[WHITE] * np.einsum("goit,goit->go", kernel, kernel)).sum(0), kind="stable")
            rest = order[_OUTPUTS:]
            some = rest[np.linspace(0, len(rest) - 1, 2 * _OUTPUTS + 1).astype(int)[1::2]]
            chosen, stands_for = np.append(order[:_OUTPUTS], some), np.repeat([1, len(rest) / _OUTPUTS], _OUTPUTS)
            kernel, self.gain = kernel[:, chosen], self.gain[..., chosen] * stands_for
        self.peaks: Array = np.abs(np.ascontiguousarray(kernel.transpose(3, 0, 1, 2))).max(0)
        """(groups, outputs, inputs): the largest magnitude over the taps."""
        self._has_free_bias, ones = layer.has_free_bias, np.ones(len(self.channels))
        self._unit = plan.layers[layer].weight_harm / (self._relative(ones * 0, ones) or np.inf)

    def __call__(self, shift: Floats, scale: Floats) -> float:
        return self._unit * self._relative(shift, scale)

    def _relative(self, shift: Floats, scale: Floats) -> float:
        groups = len(self.peaks)
        largest = (self.peaks * scale.reshape(groups, 1, -1).astype(np.float32)).max(2)
        powers = input_power(self.channels.mapped(shift, scale), self._has_free_bias).reshape(2, groups, -1).sum(2)
        return float(((self.gain * np.square(largest, dtype=np.float64)).sum(2) * powers).sum())

    @property
    def shares(self) -> Floats:
        """For each input channel, the most of an output's range that its weights take up."""
        return np.asarray((self.peaks / self.peaks.max(2, keepdims=True).clip(1e-30)).max(1).reshape(-1), np.float64)


class _Scaling(NamedTuple):
    price: float
    shift: Floats
    scale: Floats


class _Smoother:
    def __init__(self, plan: QuantPlan) -> None:
        self.plan, self.regions = plan, Regions(plan)
        self.faint = FAINT * float(
            np.sum(np.minimum([plan.layers[n].weight_harm for n in plan.with_mode("integer")], 0.01))
        )
        self.done: set[str] = set()
        """The tensors that were scaled."""
        self.tried: set[str] = set()

    def smooth(self, name: str) -> None:
        """Try the tensor's whole region, and then a seam before its layers alone."""
        plan = self.plan
        channels, in_integers = plan.profiles[name].channels, plan.edges[name].integer_source
        if name in self.done or channels.axis is None or channels.axis >= 0 or len(channels) == 1:
            return
        if name not in self.tried:
            region = self.regions.find(name, channels.axis, len(channels), True)
            self.tried.update(region.tensors)
            # A transformer's residual stream is float, so there is nothing to gain from scaling all of it.
            has_integers = any(each in plan.edges and plan.edges[each].integer_source for each in region.tensors)
            if (has_integers or not (region.entries or region.exits)) and self._smooth(region):
                return
        if not in_integers:
            self._smooth(self.regions.find(name, channels.axis, len(channels), False))

    def equalize_weights(self, layer: Layer) -> None:
        """Even out the weights of the input channels, as where features come in their raw units."""
        plan = self.plan
        region = self.regions.find(layer.input, layer.input_axis, layer.inputs, False)
        known = [plan.profiles.get(each.input) for each in region.sinks]
        if not known or not all(each and each.observed.along(region.axis, region.count) for each in known):
            return
        if any(name in self.done or name in plan.edges for name in region.tensors):
            return
        weights = [_WeightHarm(plan, each) for each in region.sinks if plan.layers[each].mode != "float"]
        nothing, scale = np.zeros(region.count), 1 / np.max([each.shares for each in weights], axis=0).clip(1e-6)
        before, after = (sum(each(nothing, tried) for each in weights) for tried in (nothing + 1, scale))
        if after < min(before / 2, before - UNEVEN_WEIGHTS):
            self._apply(region, weights, _Scaling(after, nothing, scale / np.exp(np.log(scale).mean())), None)

    def _smooth(self, region: Region) -> bool:
        plan = self.plan
        edges = {name: plan.edges[name] for name in region.tensors if name in plan.edges}
        rounded = {name: plan.profiles[name] for name, edge in edges.items() if edge.grid == name}
        # To scale what is already rounded would only round it again.
        if (
            any(name in edges and edges[name].integer_source for name in region.entries)
            or not region.sinks + region.exits
        ):
            return False
        needed = [*rounded, *(layer.input for layer in region.sinks)]
        if not all(n in plan.profiles and plan.profiles[n].observed.along(region.axis, region.count) for n in needed):
            return False
        if not self.done.isdisjoint(region.tensors) or any((pin := plan.pin(n)) and pin.range for n in rounded):
            return False
        nothing = np.zeros(region.count)
        plain = self._activation_harm(rounded, nothing, nothing + 1)
        seams = bool(region.entries or region.exits)
        if seams and not plan.config.takes_seams:
            return False
        # Where an NPU's input has 16 bits, it is the weights that stand to gain.
        wide = (plan.layers[each] for each in region.sinks if plan.dtype(each.input) == plan.target.wide)
        uneven = any(each.weight_harm > UNEVEN_WEIGHTS for each in wide)
        if plain <= self.faint * (1 if seams else 0.1) and not uneven:
            return False
        weights = [_WeightHarm(plan, layer) for layer in region.sinks if plan.layers[layer].mode != "float"]
        plain += WEIGHT_CAUTION * sum(plan.layers[each.layer].weight_harm for each in weights)
        home = self.regions.shifter(region) if region.sinks else None
        best = min(self._scalings(region, rounded, weights, home is not None), key=lambda each: each.price)
        if not best.price < (min(plain * WORTH_A_SEAM, plain - self.faint) if seams else plain * WORTH_FOLDING):
            return False
        self._apply(region, weights, best, home)
        return True

    def _apply(self, region: Region, weights: list[_WeightHarm], best: _Scaling, home: Node | None) -> None:
        for each in weights:
            self.plan.update(each.layer, weight_harm=each(best.shift, best.scale), smoothed=True)
        names = self.regions.rescale(region, best.scale)
        if best.shift.any():
            self.regions.shift(region, home, best.shift / best.scale)
        self.done.update(region.tensors, names.values())

    def _scalings(
        self, region: Region, rounded: dict[str, Profile], weights: list[_WeightHarm], has_home: bool
    ) -> list[_Scaling]:
        bounds = {name: self._bounds(name, profile) for name, profile in rounded.items()}
        shifts = [(np.zeros(region.count), 1.0)]
        if self._may_shift(region, list(rounded), has_home):
            free = has_home and all(layer.has_free_bias for layer in region.sinks)
            shifts.append((bounds[region.sinks[0].input].mean(0), WORTH_FOLDING if free else WORTH_A_SEAM))
        gain = np.sum([rounded[name].gain[WHITE] * np.square(np.ptp(each)) for name, each in bounds.items()], axis=0)
        shares = np.max([each.shares for each in weights], axis=0).clip(1e-6) if weights else np.ones(region.count)
        found = []
        for shift, worth in shifts:
            reaches = [np.abs(each - shift).max(0) for each in bounds.values()]
            sizes = np.max([reach / (reach.max() or 1) for reach in reaches], axis=0).clip(1e-8)
            harmless = np.sqrt(SLACK * np.mean(gain * np.square(sizes)) / (gain + 1e-300))
            sizes = np.maximum(sizes, harmless.clip(max=1))
            for strength, balanced in product(STRENGTHS, (False, True)):
                if balanced and (strength == 1 or np.ptp(shares) < 0.1):
                    continue
                scale = sizes**strength / shares ** ((1 - strength) * balanced)
                scale /= np.exp(np.log(scale).mean())
                harm = self._activation_harm(rounded, shift, scale) + WEIGHT_CAUTION * sum(
                    each(shift, scale) for each in weights
                )
                found.append(_Scaling(harm / worth, shift, scale))
        return found

    def _bounds(self, name: str, profile: Profile) -> Floats:
        """(2, channels): how far each must reach, on data that was not recorded too."""
        if self.plan.form(name) == "dynamic":
            reach = DYNAMIC_PEAK * np.sqrt(profile.channels.variance)
            return np.array([profile.channels.mean - reach, profile.channels.mean + reach])
        return np.array(profile.tails.reach(np.log1p(HEADROOM_VALUES / profile.values_per_channel)))

    def _activation_harm(self, rounded: dict[str, Profile], shift: Floats, scale: Floats) -> float:
        total, scaling = 0.0, xxhash.xxh3_128_digest(shift.tobytes() + scale.tobytes())
        for name, profile in rounded.items():
            grid, dynamic = self.plan.config.grid(self.plan.dtype(name)), self.plan.form(name) == "dynamic"
            known = _priced.setdefault(profile, {})
            if (scaling, grid, dynamic) not in known:
                mapped = profile.mapped(shift, scale) if shift.any() or (scale != 1).any() else profile
                known[scaling, grid, dynamic] = mapped.dynamic_harm(grid) if dynamic else mapped.best_range(grid)[1]
            total += known[scaling, grid, dynamic]
        return total

    def _may_shift(self, region: Region, rounded: list[str], has_home: bool) -> bool:
        if len(rounded) != 1 or {layer.input for layer in region.sinks} != set(rounded):
            return False
        exact = all(layer.takes_bias and not layer.pads for layer in region.sinks)
        # A scale that is found at run time is no help to quiet samples once they are moved off zero.
        steady = self.plan.form(rounded[0]) != "dynamic"
        return exact and steady and (has_home or not self.plan.edges[rounded[0]].integer_source)
