"""Give each rounded tensor its encoding."""

import math
from dataclasses import replace

from calib.core.encoding import Encoding
from calib.core.ranges import Range, choose
from calib.quant.graph import layers
from calib.quant.plan import QuantPlan


def limit(plan: QuantPlan) -> None:
    """Where the user chose a range method, cut each rounded tensor to its range. This comes before smoothing."""
    config = plan.config
    method = config.method or ("minmax" if "range_search" in config.skip else None)
    for name, edge in plan.edges.items() if method else ():
        if edge.grid not in plan.profiles:
            continue  # The rows of a table that was not recorded, which have the table's range.
        profile, grid = plan.profiles[edge.grid], config.grid(plan.dtype(name))
        options = {"bits": grid.bits, "symmetric": grid.symmetric, **config.parameters}
        lows, highs = zip(*(choose(each, str(method), **options) for each in profile.observed.tensors), strict=True)
        plan.profiles[edge.grid] = replace(profile, limits=(min(lows), max(highs)), exposed=True, fixed=True)


def run(plan: QuantPlan) -> None:
    """Fill in the encodings that the plan's edges lack."""
    for name, edge in plan.edges.items():
        if edge.grid == name and name not in plan.encodings:
            plan.encodings[name], plan.harms[name] = encode(plan, name, plan.form(name))


def encode(plan: QuantPlan, name: str, form: str) -> tuple[Encoding, float]:
    """A tensor's best encoding in a form, and its harm."""
    profile, pin, symmetric = plan.profiles[name], plan.pin(name), plan.config.symmetric
    if form == "dynamic":
        whole = Encoding.of_range(-1.0 if profile.channels.low.min() < 0 else 0.0, 1.0, plan.config.dtype, symmetric)
        return replace(whole, dynamic=_row_axes(plan, name)), profile.dynamic_harm(plan.config.grid())
    grid = plan.config.grid(form)
    ends, harm = (pin.range, profile.harm(*pin.range, grid)) if pin and pin.range else profile.best_range(grid)
    if not (pin and pin.range):
        least, most = _bounds(plan, name)
        ends = max(ends[0], least), min(ends[1], most)
    return Encoding.of_range(*ends, form, symmetric), harm


def _bounds(plan: QuantPlan, name: str) -> Range:
    """Those of the Relu or Clip that gave a tensor its values.

    Levels beyond them would be wasted. And the runtime could not drop that operator, so the layer before it would lose
    its integer kernel.
    """
    graph = plan.graph
    source = graph.producer(plan.lineage(name)[-1])
    if not source or source.operator not in ("Relu", "Clip"):
        return -math.inf, math.inf
    return graph.bounds(source)


def _row_axes(plan: QuantPlan, name: str) -> tuple[int, ...]:
    """The axes that its layers mix, along which one scale must hold: a token's channels, or all of a picture."""
    found = [layer for node in plan.edges[name].readers for layer in layers.of(plan.graph, node)]
    return tuple(range(min(layer.input_axis for layer in found), 0))
