"""For runtimes that fuse a convolution with what follows it: round what operations without weights read as well.

A convolution writes integers only if all that read its result take integers: the next layer, but also a residual Add,
a pool, or the gate of a squeeze-and-excitation block.
"""

from calib.exec.graph import operators
from calib.exec.graph.nodes import Node
from calib.quant.graph.model import OUTSIDE
from calib.quant.plan import Edge, QuantPlan


def may_round(plan: QuantPlan, name: str) -> bool:
    """Whether all that read a tensor can take it on a fixed range."""
    usable = name in plan.profiles and not plan.profiles[name].observed.flaw
    return usable and plan.form(name) not in ("float", "dynamic") and OUTSIDE not in plan.graph.readers(name)


def add_edges(plan: QuantPlan, nodes: list[Node], edges: dict[str, Edge], leads_on: set[str]) -> None:
    """Go by each rule's `reads`. `leads_on` holds the tensors on which some layer's input depends."""
    graph, layers = plan.graph, {layer.node for layer in plan.layers}
    # For each tensor that follows a convolution with no layer between, the tensor of which it is a function.
    origins = {layer.output: layer.output for layer in plan.with_mode("integer") if layer.convolves}
    for node in nodes:
        inputs, rule = list(dict.fromkeys(graph.computed(node))), plan.target.rules.get(node.operator)
        if node in layers or node.operator in operators.NORMALIZATIONS or origins.keys().isdisjoint(inputs):
            continue
        joins = len({origins.get(name, name) for name in inputs}) > 1
        origins[node.outputs[0]] = node.outputs[0] if joins else origins[inputs[0]]
        # Without a join, as in x * sigmoid(x), an Add or a Mul is a step of an activation function.
        step = node.operator in operators.BINARY and not joins
        if not rule or rule.reads == "float" or step or node.outputs[0] not in leads_on:
            continue
        if rule.reads == "branch":
            fused = next((name for name in inputs if name not in edges and graph.only_reader(name)), None)
            inputs = [name for name in inputs if name != fused]
        for name in inputs:
            if may_round(plan, name):
                edges[name] = Edge(graph.readers(name), name, True)
