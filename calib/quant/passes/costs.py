"""A cost model: which layers would run slower in integers. It times nothing, so that its answer is repeatable."""

import math

from calib.exec.graph.nodes import Node
from calib.quant.graph.layers import Layer
from calib.quant.plan import QuantPlan
from calib.quant.targets.target import Speeds

MARGIN = 0.9
"""Integers must be predicted to take less than this share of float's time, since the model is rough."""


def slower(plan: QuantPlan, speeds: Speeds) -> list[Layer]:
    """Among the plan's integer layers.

    Convolutions go together, since integer ones keep channels last and float ones in blocks, and each change of layout
    costs about as much as a layer gains. Only one that loses far more than that detour is taken out by itself.
    """
    integer = plan.with_mode("integer")
    saved = {each: MARGIN * _float_time(plan, each, speeds) - _integer_time(plan, each, speeds) for each in integer}
    convolutions = [each for each in plan.layers if each.convolves]
    detours = {
        each: 2 * (_size(plan, each.input) + _size(plan, each.output)) * speeds.conversion for each in convolutions
    }
    fused = [
        n
        for n in convolutions
        if n in saved and plan.rounded_output(n.node) and saved[n] > -3 * detours[n] - speeds.convolution * 2
    ]
    lost = _conversion_time(plan, fused, speeds) + sum(detours.values()) - sum(detours[each] for each in fused)
    kept = set(fused) if sum(saved[each] for each in fused) > lost else set()
    return [each for each in integer if (each not in kept if each.convolves else saved[each] <= 0)]


def _size(plan: QuantPlan, name: str) -> float:
    return plan.profiles[name].observed.size if name in plan.profiles else 0.0


def _is_depthwise(layer: Layer) -> bool:
    return layer.convolves and layer.axes.groups == layer.inputs > 1


def _float_time(plan: QuantPlan, layer: Layer, speeds: Speeds) -> float:
    product = speeds.float_depthwise if _is_depthwise(layer) else speeds.float_product
    return speeds.operation + max(plan.work(layer) * product, layer.weight.size * 4 * speeds.weight_byte)


def _integer_time(plan: QuantPlan, layer: Layer, speeds: Speeds) -> float:
    if not layer.regular or layer.side == 0 or plan.dtype(layer.input).endswith("16"):
        return math.inf  # It has no kernel.
    product = speeds.integer_depthwise if _is_depthwise(layer) else speeds.integer_product
    time = speeds.operation + max(plan.work(layer) * product, layer.weight.size * speeds.weight_byte)
    inputs, outputs = _size(plan, layer.input), _size(plan, layer.output)
    if layer.convolves:
        fetches = outputs / layer.outputs * layer.taps * (layer.taps > 1)
        # A grouped convolution takes a general kernel, a group at a time.
        fetches *= 1 if layer.axes.groups == 1 or _is_depthwise(layer) else 4 * layer.axes.groups
        return time + speeds.convolution + outputs * speeds.requantization + fetches * speeds.gathering
    passes, operations = (5, 7) if plan.form(layer.input) == "dynamic" else (1, 1)
    return time + (passes * inputs + outputs) * speeds.conversion + operations * speeds.operation


def _conversion_time(plan: QuantPlan, convolutions: list[Layer], speeds: Speeds) -> float:
    """Of entering and leaving integers around these layers."""

    def stays(reader: Node) -> bool:
        rule = plan.target.rules.get(reader.operator)
        return bool(rule and (rule.output == "shared" or plan.rounded_output(reader)))

    entered = list(dict.fromkeys(each.input for each in convolutions if not plan.edges[each.input].integer_source))
    left = [name for name, edge in plan.edges.items() if edge.integer_source and not all(map(stays, edge.readers))]
    # A float convolution applies its activation function as it goes. After an integer one, that is a pass of its own.
    elements = sum(_size(plan, name) for name in entered) + 2 * sum(_size(plan, name) for name in left)
    return elements * speeds.conversion + (len(entered) + 2 * len(left)) * speeds.operation
