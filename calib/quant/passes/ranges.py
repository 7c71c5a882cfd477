"""Give each rounded tensor its encoding."""

from dataclasses import replace

from calib.core.encoding import Encoding
from calib.core.ranges import choose
from calib.quant.graph import layers
from calib.quant.plan import QuantPlan


def limit(plan: QuantPlan) -> None:
    """Where the user chose a range method, cut each rounded tensor to its range. This comes before smoothing."""
    config = plan.config
    method = config.method or ("minmax" if "range_search" in config.skip else None)
    for name, edge in plan.edges.items() if method else ():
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
    return Encoding.of_range(*ends, form, symmetric), harm


def _row_axes(plan: QuantPlan, name: str) -> tuple[int, ...]:
    """The axes that its layers mix, along which one scale must hold: a token's channels, or all of a picture."""
    found = [layer for node in plan.edges[name].readers for layer in layers.of(plan.graph, node)]
    return tuple(range(min(layer.input_axis for layer in found), 0))
