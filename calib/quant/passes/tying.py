"""Find an embedding table that has the same weights as the head, so that one set of integers can serve both."""

import numpy as np

from calib.core.encoding import Array
from calib.quant.graph import layers
from calib.quant.passes import language
from calib.quant.plan import QuantPlan

_ROWS = 2048
"""So many are compared at a time."""


def run(plan: QuantPlan) -> None:
    """This follows smoothing. Where that has scaled either one's channels, a Mul after the lookup makes up for it."""
    graph, groups = plan.graph, layers.by_weight(plan.with_mode("integer", "weight-only"))
    tables = [group for group in groups if group[0].kind == "table"]
    # A runtime that cannot fold a Transpose of integers when it loads the model needs a copy for each.
    heads = language.heads(plan) if tables and plan.target.folds_casts else []
    for sharing in (group for group in groups if group[0] in heads):
        head = sharing[0]
        as_table = head.weight.transposed((1, 0)) if head.axes.weight_output else head.weight
        for lookups in tables:
            table, decided = lookups[0], plan.layers[lookups[0]]
            alike = table.weight.shape == as_table.shape and decided.block_bits == plan.layers[head].block_bits
            factors = _column_factors(table.weight.load(), as_table.load()) if alike and not decided.tied_to else None
            if factors is None:
                continue
            name = graph.add_constant(table.weight_name, as_table)
            for layer in lookups:
                graph.set_input(layer.node, 0, name)
                plan.update(layer, tied_to=head)
                if (factors != 1).any():
                    graph.follow(layer.node, "tied", "Mul", [graph.add_constant(f"{name}_columns", factors)])
            break


def _column_factors(table: Array, head: Array) -> Array | None:
    """Those for which table = head * factors, if there are any."""
    ours, theirs = (np.abs(each[:_ROWS]).sum(0, np.float64) for each in (table, head))
    factors = np.divide(ours, theirs, out=np.ones_like(ours), where=theirs > 0).astype(table.dtype)
    for start in range(0, len(table), _ROWS):
        rows = table[start : start + _ROWS]
        if np.abs(rows - head[start : start + _ROWS] * factors).max() > 1e-5 * np.abs(rows).max():
            return None
    return np.asarray(factors)
