"""Round every tensor that an integer operation reads or writes."""

from calib.quant.graph.model import OUTSIDE
from calib.quant.integer.operations import IntegerGraph, analyze
from calib.quant.plan import Edge, QuantPlan

LOOKED_UP = "since a table is only looked up"


def run(plan: QuantPlan) -> IntegerGraph:
    """Fill in the plan's edges, and note the operations that stay in float."""
    found = analyze(plan)
    plan.floats = found.floats
    for layer in plan.with_mode("integer", "weight-only"):
        if layer.node in found.floats:
            plan.update(layer, mode="float", reason=found.floats[layer.node], weights=None, bias_shift=None)
    plan.edges = {}
    for name, grid in found.grids.items():
        from_integers = name != grid or found.roundings[grid].source is not None
        readers = plan.graph.readers(name)
        kept = [each for each in readers if each is not OUTSIDE and each not in found.floats]
        plan.edges[name] = Edge(readers if from_integers else kept, grid, from_integers)
    return found


def for_smoothing(plan: QuantPlan) -> None:
    """Keep only the edges that smoothing should even out.

    Where 16 bits can be had, those are the layers' inputs and outputs. What lies between layers can then be widened
    cheaply, as if it were float, and so can the Mul at a seam.
    """
    if not plan.config.takes_seams:
        plan.edges = {name: edge for name, edge in plan.edges.items() if edge.grid in plan.profiles}
        return
    products = [layer for layer in plan.with_mode("integer") if layer.kind == "product"]
    results = {name for layer in products if (name := plan.rounded_output(layer.node))}
    edges = {name: plan.edges[name] for name in plan.edges if name in results}
    for layer in products:
        grid = plan.edges[layer.input].grid
        edge = Edge([], grid, True) if grid in results else Edge([], layer.input, False)
        if layer.input not in results and edge.grid in plan.profiles:
            edges.setdefault(layer.input, edge).readers.append(layer.node)
    plan.edges = {name: edges[name] for name in plan.edges if name in edges}
