"""Decide which layers run in integers, which tensors are rounded, and which of their readers see the rounded values.

A layer's input must be rounded. Every other rounding costs accuracy, so it is made only where it lets the runtime stay
in integers, by the target's rules.
"""

import numpy as np

from calib.exec.graph.nodes import Node
from calib.quant.graph.layers import Layer
from calib.quant.passes import branches, costs, dynamic_scaling
from calib.quant.plan import Edge, QuantPlan

NOT_FASTER = "since integer kernels would not be faster"


def run(plan: QuantPlan) -> None:
    """Fill in the plan's edges. It can be run again after tensors were pinned."""
    for layer in plan.with_mode("integer"):
        if reason := _obstacle(plan, layer):
            plan.update(layer, mode="weight-only", reason=reason)
    plan.edges = _edges(plan)
    if plan.config.activations is None and plan.target.speeds:
        slow = [layer for layer in costs.slower(plan, plan.target.speeds) if not _insisted(plan, layer)]
        for layer in slow:
            plan.update(layer, mode="weight-only", reason=NOT_FASTER)
        if slow:
            plan.edges = _edges(plan)


def _obstacle(plan: QuantPlan, layer: Layer) -> str:
    rule = plan.target.rules.get(layer.node.operator)
    if layer.kind != "product" or not rule or (rule.applies and not rule.applies(layer.node)):
        return f"since {layer.node.operator} has no integer kernel"
    if layer.input not in plan.profiles:
        return "since the input was not recorded, or never held a value"
    pin, form = plan.pin(layer.input), plan.form(layer.input)
    if form == "float":
        return pin.reason if pin else "as asked"
    if flaw := plan.profiles[layer.input].observed.flaw:
        return f"since the input holds {flaw}"
    if (bias := layer.bias) is not None and not np.isfinite(bias).all():
        return "since the bias holds NaN or Inf"
    if form == "dynamic" and not dynamic_scaling.applies(layer):
        return "since its input cannot be scaled at run time"
    return ""


def _insisted(plan: QuantPlan, layer: Layer) -> bool:
    """Whether an override gives its input, or a convolution's output, a type or a range."""
    names = [layer.input, *filter(None, [plan.rounded_output(layer.node)])]
    return any(pin and pin.asked and pin.form != "float" for pin in map(plan.pin, names))


def _edges(plan: QuantPlan) -> dict[str, Edge]:
    graph, edges = plan.graph, dict[str, Edge]()
    integer = {layer.node: layer for layer in plan.with_mode("integer")}
    for node, layer in integer.items():
        edges.setdefault(layer.input, Edge([], layer.input, False)).readers.append(node)
    nodes = graph.nodes()
    leads_on = before_layers(plan, nodes)
    branches.add_edges(plan, nodes, edges, leads_on)
    # For each tensor that nothing sees unrounded, the one whose range it is rounded to.
    grids: dict[str, str] = {}
    for node in nodes:
        rule = plan.target.rules.get(node.operator)
        # A range that starts at zero does a Relu's work. A symmetric one cannot, so there the Relu is its own step.
        moves = rule.output == "shared" if rule else plan.config.symmetric and node.operator == "Relu"
        if moves and node.inputs[0] in grids:
            name = node.outputs[0]
            grids[name] = grids[node.inputs[0]]
            if name in edges and plan.form(name) != "dynamic":
                edges[name] = Edge(edges[name].readers, grids[name], True)
        elif rule and rule.output == "own":
            name = plan.past_activation(node.outputs[0])
            if node in integer:
                # What leads to no other layer is the model's answer, which a range would cap at the recorded peaks.
                asked = (pin := plan.pin(name)) and pin.asked
                rounds = bool(name in leads_on or asked) and plan.form(integer[node].input) != "dynamic"
            else:
                rounds = name in edges and all(each in grids for each in node.inputs)
            if rounds and branches.may_round(plan, name):
                grids[name], edges[name] = name, Edge(graph.readers(name), name, True)
    return edges


def before_layers(plan: QuantPlan, nodes: list[Node]) -> set[str]:
    """The tensors on which some layer's input depends."""
    found = {layer.input for layer in plan.layers}
    for node in reversed(nodes):
        if not found.isdisjoint(node.outputs) and node.operator != "Shape":
            found.update(node.inputs)
    return found
