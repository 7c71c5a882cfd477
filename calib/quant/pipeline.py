"""The passes, in order: from a prepared model to a plan."""

from collections.abc import Callable

from calib.exec.run.threads import blas_threads
from calib.quant.config import Config
from calib.quant.graph import layers
from calib.quant.integer import encodings, tables, widths
from calib.quant.integer import placement as integer_placement
from calib.quant.passes import (
    blocks,
    channel_scaling,
    dynamic_scaling,
    language,
    placement,
    precision,
    ranges,
    rounding,
    selection,
    smoothing,
    tying,
    unbounded,
)
from calib.quant.plan import LayerPlan, Pins, QuantPlan
from calib.quant.prepare.prepared import Prepared
from calib.quant.sensitivity.gains import Gains

PASSES: list[tuple[str, Callable[[QuantPlan], None]]] = [
    ("selection", selection.run),
    ("blocks", blocks.run),
    ("channel_scaling", channel_scaling.run),
    ("unbounded", unbounded.run),
    ("dynamic_scaling", language.run),
    ("dynamic_scaling", dynamic_scaling.run),
    ("placement", placement.run),
    ("range_limits", ranges.limit),
    ("smoothing", smoothing.run),
    ("placement", placement.run),
    ("ranges", ranges.run),
]
"""These decide the activations. `make` adds precision, which may run them again, and then rounds the weights."""
ALL_INTEGER_PASSES: list[tuple[str, Callable[[QuantPlan], object]]] = [
    ("selection", selection.run),
    ("placement", integer_placement.run),
    ("range_limits", ranges.limit),
    ("smoothed_edges", integer_placement.for_smoothing),
    ("smoothing", smoothing.run),
    ("smoothing", tables.run),
    ("ranges", encodings.run),
]
"""Likewise, for a target on which every operator runs in integers."""
_PRECISION_ROUNDS = 3


@blas_threads(1)
def make(prepared: Prepared, gains: Gains, config: Config) -> QuantPlan:
    """The best plan that the dump alone can give."""
    plan = draft(prepared, gains, config, Pins())
    # A language model's predicted harm is too unsure to trade its size and speed on, and its scales follow the text.
    spares = "precision" not in config.skip and not language.is_dynamic(plan)
    if spares and config.target.all_integer:
        plan = amended(plan, widths.choose(plan))
        if pins := widths.for_redraft(plan):
            plan = draft(prepared, gains, config, pins)
            plan = amended(plan, widths.choose(plan))
    elif spares:
        # An input that now stays in float is no longer smoothed, which may leave its layer's weights the most
        # sensitive, or make integers too slow for its neighbours. So the plan is made anew, and looked at again.
        for _ in range(_PRECISION_ROUNDS):
            pins = plan.pins | precision.choose(plan)
            if pins == plan.pins:
                break
            plan = draft(prepared, gains, config, pins)
    if "tying" not in config.skip and not config.target.all_integer:
        tying.run(plan)
    rounding.run(plan)
    if spares:
        rounding.widen_harmful(plan)
    return plan


@blas_threads(1)
def draft(prepared: Prepared, gains: Gains, config: Config, pins: Pins, until: str = "") -> QuantPlan:
    """A plan that keeps to `pins`, without its weights. `until` names a pass after which to stop."""
    graph, twins = prepared.graph.copy()
    harms = {(twins[node], side): harm for (node, side), harm in gains.weights.items()}
    start = {layer: LayerPlan("integer", weight_harm=harms[layer.node, layer.side]) for layer in layers.find(graph)}
    plan = QuantPlan(config, graph, dict(prepared.shapes), dict(gains.profiles), start, pins)
    for name, run in ALL_INTEGER_PASSES if config.target.all_integer else PASSES:
        if name not in config.skip:
            run(plan)
        if name == until:
            break
    return plan


def amended(plan: QuantPlan, pins: Pins) -> QuantPlan:
    """A finished plan with more pins. Its graph and its rounded weights stay, so this is quick."""
    plan = plan.copy()
    plan.pins |= pins
    if plan.target.all_integer:
        encodings.run(plan)
        return plan
    for name in [name for name in plan.encodings if (pin := plan.pin(name)) and pin in pins.tensors.values()]:
        del plan.encodings[name]
    pinned = {layer: pins.weights[position] for position, layer in enumerate(plan.layers) if position in pins.weights}
    for sharing in layers.by_weight(pinned):
        if plan.layers[sharing[0]].block_bits == 4:
            rounding.widen(plan, sharing)
            continue
        for layer in sharing:
            plan.update(layer, mode="float", reason=pinned[layer], weights=None, bias_shift=None, block_bits=0)
    placement.run(plan)
    ranges.run(plan)
    return plan
