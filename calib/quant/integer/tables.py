"""Give each row of an embedding table a scale of its own, although an NPU takes only one for the whole table."""

import numpy as np

from calib.core.catalog import MASK_FLOOR
from calib.quant.graph import layers
from calib.quant.graph.constant import peaks
from calib.quant.plan import QuantPlan

WORTH = 0.6
"""The most that a typical row's step may be, as a share of the whole table's, for this to be worth two operations."""


def run(plan: QuantPlan) -> None:
    """Divide each row by its peak. The running model looks the peaks up too, and multiplies them back."""
    graph = plan.graph
    tables = [layer for layer in plan.with_mode("integer") if layer.kind == "table" and layer.output in plan.profiles]
    for sharing in layers.by_weight(tables) if plan.config.mixed else ():
        table, name = sharing[0].weight, sharing[0].weight_name
        values = table.load()
        sizes = peaks(values, (1,))
        if sizes.max() >= -MASK_FLOOR:
            continue  # It may hold a mask's fill, which is cut short when the table is rounded.
        typical = float(np.sqrt(np.square(sizes).mean()))
        if not 2 * typical < WORTH * np.ptp(values):
            continue
        # Peaks that lie on the levels of 8 bits lose nothing when they are rounded themselves.
        step = sizes.max() / 255
        sizes = (np.ceil(sizes / step).clip(1, 255) * step).astype(np.float32)
        rows, factors = graph.add_constant(name, table.scaled(1 / sizes)), graph.add_constant(f"{name}_peaks", sizes)
        for layer in sharing:
            found = graph.compute("Gather", [factors, layer.input], f"{layer.output}_peaks", graph.home(layer.node))
            graph.set_input(layer.node, 0, rows)
            result = graph.follow(layer.node, "relative", "Mul", [found]).outputs[0]
            plan.profiles[layer.output] = plan.profiles[result].mapped(0.0, typical)
