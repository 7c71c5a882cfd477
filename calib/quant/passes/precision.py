"""Spare the few roundings that do most of the harm, where that is worth the speed or the size that it costs."""

import math
from collections import defaultdict

import numpy as np

from calib.core.histogram import Floats
from calib.quant.graph import layers
from calib.quant.integer import widths
from calib.quant.passes import dynamic_scaling, ranges
from calib.quant.plan import Pin, Pins, QuantPlan, Relief

POOR, GOOD = 24.0, 36.0
"""Predicted dB. Under the first, each dB counts several times. Over the second, more is worth nothing."""
URGENCY = {3e6: 10.0, 5e7: 3.3}
"""How many times, by the model's multiply-adds in a sample. A small model has only microseconds to lose."""
ALL_WORK = 40.0
"""The dB that would be worth running every layer in float."""
ALL_WEIGHTS = 60.0
"""The dB that would be worth storing every weight in float."""
MOST_FLOAT_SHARE, FEW_WEIGHTS = 0.1, 1e6
"""From the dump alone, no more of the weights than this share, or this number, stay in float for their harm."""
DYNAMIC_COST = 0.15
"""What finding a scale at run time costs, as a share of what running the layer in float does."""
SENSITIVE = "as the most sensitive"


def choose(plan: QuantPlan) -> Pins:
    """As many of the best reliefs as are worth their cost."""
    ranked, kept = _affordable(plan, reliefs(plan))
    costs = np.cumsum([0.0, *(each.cost for each in ranked)])
    # The noise that remains is summed from the far end, since a difference of huge numbers would lose it.
    left = np.cumsum([sum(each.harm for each in kept), *(each.harm for each in reversed(ranked))])[::-1]
    return joined(ranked[: int(np.argmax(worth(plan, -10 * np.log10(left.clip(1e-30))) - costs))])


def _affordable(plan: QuantPlan, ranked: list[Relief]) -> tuple[list[Relief], list[Relief]]:
    """Split off the reliefs that would leave too many weights in float for a prediction to justify. Data can."""
    sizes = [layer.weight.size for layer in plan.layers]
    rounded = sum(sizes[min(each.pins.weights)] for each in ranked if each.pins.weights)
    allowed = min(max(MOST_FLOAT_SHARE * rounded, FEW_WEIGHTS), rounded - 1)
    found: tuple[list[Relief], list[Relief]] = [], []
    for each in ranked:
        size = sizes[min(each.pins.weights)] if each.pins.weights else 0
        found[size > allowed].append(each)
        allowed -= size * (size <= allowed)
    return found


def worth(plan: QuantPlan, decibels: Floats | float) -> Floats:
    """How good a model with such an SQNR is, in dB that can be set against a relief's cost."""
    return np.minimum(decibels, GOOD) - (urgency(plan) - 1) * np.maximum(POOR - decibels, 0)


def spent(plan: QuantPlan) -> float:
    """What the layers that were spared as sensitive cost, in dB."""
    spared = [layer for layer, decided in plan.layers.items() if decided.reason == SENSITIVE]
    work = sum(map(plan.work, spared)) / (sum(map(plan.work, plan.layers)) or 1)
    floats = sum(layer.weight.size for layer in spared if plan.layers[layer].mode == "float")
    return ALL_WORK * work + ALL_WEIGHTS * floats / sum(layer.weight.size for layer in plan.layers)


def urgency(plan: QuantPlan) -> float:
    """See `URGENCY`."""
    work = sum(map(plan.work, plan.layers)) or 1.0
    return float(np.interp(math.log(work), np.log(list(URGENCY)), list(URGENCY.values())))


def reliefs(plan: QuantPlan, reason: str = SENSITIVE) -> list[Relief]:
    """Every relief, those that remove the most noise for their cost first. What the user asked for stays."""
    if plan.target.all_integer:
        return widths.ranked(plan, reason)
    total = sum(map(plan.work, plan.layers)) or 1.0
    shares = {layer: plan.work(layer) / total for layer in plan.with_mode("integer")}
    found = [*_of_activations(plan, shares, reason), *_of_weights(plan, shares, reason)]
    return sorted(found, key=lambda relief: -relief.harm / relief.cost)


def joined(chosen: list[Relief]) -> Pins:
    """The pins of several reliefs. Of two for one tensor, float wins."""
    pins = sorted(
        (pair for relief in chosen for pair in relief.pins.tensors.items()), key=lambda p: p[1].form == "float"
    )
    weights = {position: why for relief in chosen for position, why in relief.pins.weights.items()}
    return Pins(dict(pins), weights, {name: why for relief in chosen for name, why in relief.pins.wide.items()})


def _of_activations(plan: QuantPlan, shares: dict[layers.Layer, float], reason: str) -> list[Relief]:
    # By recorded tensor: the share of the work that leaves integers unless it is rounded, and its harm.
    lost: dict[str, float] = defaultdict(float)
    harms: dict[str, float] = defaultdict(float)
    dynamic: dict[str, float] = {}
    for layer, share in shares.items():
        lost[_source(plan, layer.input)] += share
        if output := plan.rounded_output(layer.node):
            # Where the user insists on integers, the layer keeps its own input, and loses only its fast kernel.
            lost[_source(plan, output)] += share * (0.3 if plan.config.activations else 1)
    for name, edge in plan.edges.items():
        if edge.grid == name and not ((pin := plan.pin(name)) and pin.asked):
            harms[source := _source(plan, name)] += plan.harms[name]
            if _may_be_dynamic(plan, name):
                dynamic[source] = ranges.encode(plan, name, "dynamic")[1]
    found = []
    for source, harm in harms.items():
        cost = ALL_WORK * (lost[source] + 0.1 / len(harms))
        if dynamic.get(source, harm) < harm / 2:
            found.append(Relief(Pins({source: Pin("dynamic", reason)}), harm - dynamic[source], cost * DYNAMIC_COST))
            harm, cost = dynamic[source], cost * (1 - DYNAMIC_COST)
        found.append(Relief(Pins({source: Pin("float", reason)}), harm, cost))
    return found


def _of_weights(plan: QuantPlan, shares: dict[layers.Layer, float], reason: str) -> list[Relief]:
    total = sum({layer.weight_name: layer.weight.size for layer in plan.layers}.values())
    positions = {layer: position for position, layer in enumerate(plan.layers)}
    found = []
    for sharing in layers.by_weight(plan.with_mode("integer", "weight-only")):
        cost = ALL_WEIGHTS * (sharing[0].weight.size / total + 0.1 / len(positions))
        cost += ALL_WORK * sum(shares.get(each, 0.0) for each in sharing)
        pins = Pins(weights={positions[each]: reason for each in sharing})
        found.append(Relief(pins, sum(plan.layers[each].weight_harm for each in sharing), cost))
    return found


def _source(plan: QuantPlan, name: str) -> str:
    """The recorded tensor under whose name a rounding is pinned."""
    first = [each for each in plan.lineage(plan.edges[name].grid) if each in plan.profiles][-1]
    return plan.profiles[first].observed.source


def _may_be_dynamic(plan: QuantPlan, name: str) -> bool:
    """Only between matrix products: a convolution has no integer kernel with a scale that is found at run time."""
    edge = plan.edges[name]
    if edge.integer_source or plan.form(name) == "dynamic" or "dynamic_scaling" in plan.config.skip:
        return False
    readers = [layer for node in edge.readers for layer in layers.of(plan.graph, node)]
    return plan.target.dynamic and all(dynamic_scaling.applies(each) and not each.convolves for each in readers)
