"""Fit a plan's weights and biases to samples."""

from collections.abc import Callable, Sequence

import numpy as np

from calib.quant.graph import layers
from calib.quant.plan import QuantPlan
from calib.quant.search import hessians
from calib.quant.search.samples import KeptSample
from calib.quant.search.trial import Bench
from calib.quant.weights import gptq


def fitted(plan: QuantPlan, bench: Bench, samples: Sequence[KeptSample], advance: Callable[[float], None]) -> QuantPlan:
    """With GPTQ's weights, and biases that make up for the measured mean error. `advance` gets the share done."""
    plan = plan.copy()
    groups = layers.by_weight(plan.with_mode("integer", "weight-only"))
    groups = [group for group in groups if all(each.regular and each.input in plan.profiles for each in group)]
    for done, (group, sums) in enumerate(hessians.gather(plan, groups, bench, samples)):
        advance(done / len(groups))
        first, rounded = group[0], plan.layers[group[0]].weights
        if not rounded or not all(each.count and np.isfinite(each.means).all() for each in sums):
            continue
        weight = first.weight.load()
        if first.node.operator != "ConvTranspose" and "gptq" not in plan.config.skip:
            rounded = gptq.rounded(first, weight, rounded.encoding, np.sum([each.matrix() for each in sums], axis=0))
        restored = rounded.encoding.dequantize(rounded.integers.load())
        for layer, each in zip(group, sums, strict=True):
            plan.update(layer, weights=rounded)
            if plan.layers[layer].bias_shift is not None:
                exact, seen = each.means
                plan.update(layer, bias_shift=layer.response(weight, exact) - layer.response(restored, seen))
    return plan
