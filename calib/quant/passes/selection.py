"""Apply the user's patterns, and leave in float the weights that have no integer form."""

from collections.abc import Mapping, Sequence
from typing import NoReturn

import numpy as np

from calib.core import patterns
from calib.core.errors import CalibError
from calib.quant.graph.layers import Layer
from calib.quant.plan import Pin, Pins, QuantPlan

ASKED = "as asked"
_Names = Mapping[Layer, Sequence[str]]


def run(plan: QuantPlan) -> None:
    """Every layer that is not "float" afterwards has at least its weights rounded."""
    config, layers = plan.config, list(plan.layers)
    own = {layer: _names(layer) for layer in layers} if config.include or config.exclude or config.overrides else {}
    wanted = set() if config.include else set(layers)
    for pattern in config.include:
        wanted.update(_layers(own, pattern) or _unmatched(own, "--include", pattern))
    for pattern in config.exclude:
        wanted.difference_update(found := _layers(own, pattern))
        if not found:
            _pin(
                plan, _tensors(plan, pattern) or _unmatched(own, "--exclude", pattern), Pin("float", ASKED, None, True)
            )
    for position, layer in enumerate(layers):
        if reason := _obstacle(plan, layer) or (ASKED if layer not in wanted else plan.pins.weights.get(position)):
            plan.update(layer, mode="float", reason=reason)
    for pattern, value in config.overrides.items():
        # An override names tensors, or else layers, whose inputs it then means.
        names = _tensors(plan, pattern) or [layer.input for layer in _layers(own, pattern)]
        pin = Pin(value, ASKED, None, True) if isinstance(value, str) else Pin(config.dtype, ASKED, value, True)
        _pin(plan, names or _unmatched(own, "--override", pattern), pin)


def _pin(plan: QuantPlan, names: Sequence[str], pin: Pin) -> None:
    """A choice must hold for the tensors that these were moved from too, or those would be rounded first."""
    named = [each for name in names for each in plan.lineage(plan.past_activation(name)) if each in plan.profiles]
    plan.pins |= Pins({plan.profiles[name].observed.source: pin for name in named})


def _obstacle(plan: QuantPlan, layer: Layer) -> str:
    if layer.kind == "other" and layer.axes.weight_output is None:
        return f"since {layer.node.operator} has no Q/DQ form"
    if layer.weight.dtype != np.float32 and not (layer.weight.dtype == np.float16 and plan.config.block_size):
        return f"since the weights are {layer.weight.dtype}, which has no quantized form"
    if np.isnan(plan.layers[layer].weight_harm):
        return "since the weights hold NaN or Inf"
    # A merged decoder's branch that never ran shares its weights with the other. Floats would be a second copy.
    users = [each for each in plan.graph.readers(layer.weight_name) if each is not layer.node]
    others = [name for node in users for name in node.outputs[:1]]
    if not any(name in plan.profiles for name in (layer.output, layer.input, *others)):
        return "since it was not recorded, or never ran"
    return ""


def _names(layer: Layer) -> list[str]:
    """What a pattern may call a layer: its name, its weights, and its output before and after its bias and Relu."""
    graph, node = layer.graph, layer.node
    names = [node.proto.name, *node.proto.output, *node.outputs, layer.weight_name]
    names += [*node.proto.input[layer.side : layer.side + 1], *node.proto.input[2:]]
    while (following := graph.only_reader(node.outputs[0])) and following.operator in ("Add", "Relu", "Clip"):
        if len(graph.computed(following)) > 1:
            break
        node = following
        names += node.outputs
    return [*filter(None, names), *(alias for name in names for alias in graph.aliases.get(name, ()))]


def _layers(own: _Names, pattern: str) -> list[Layer]:
    """A pattern that names no layer may name a layer's input."""

    def matching(names: _Names) -> list[Layer]:
        return [each for each in own if any(patterns.matches(pattern, n, each.node.proto.op_type) for n in names[each])]

    return matching(own) or matching({layer: [*layer.node.proto.input[:2], layer.input] for layer in own})


def _tensors(plan: QuantPlan, pattern: str) -> list[str]:
    aliases = plan.graph.aliases
    return [n for n in plan.profiles if any(patterns.matches(pattern, each, "") for each in (n, *aliases.get(n, ())))]


def _unmatched(own: _Names, flag: str, pattern: str) -> NoReturn:
    examples = ", ".join(repr(layer.name) for layer in list(own)[:3])
    raise CalibError(f"{flag} {pattern!r} matches no layer with weights, nor its tensors. The layers are {examples}...")
