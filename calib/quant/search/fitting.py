"""Fit a plan's weights and biases to samples."""

from collections.abc import Callable, Collection, Sequence
from functools import reduce
from itertools import groupby
from operator import add, itemgetter

from calib.exec.run.threads import side_by_side
from calib.quant.graph import layers
from calib.quant.graph.layers import Layer
from calib.quant.graph.storage import ArrayStore
from calib.quant.plan import QuantPlan, RoundedWeights
from calib.quant.search import gathering, hessians
from calib.quant.search.hessians import Hessian
from calib.quant.search.samples import KeptSample
from calib.quant.search.trial import Bench
from calib.quant.weights import gptq

_COPIES = 4
"""Fitting a layer takes about so many times the memory of its sums and its weights."""


def fitted(plan: QuantPlan, bench: Bench, samples: Sequence[KeptSample], advance: Callable[[float], None]) -> QuantPlan:
    """With GPTQ's weights, and biases that make up for the measured mean error. `advance` gets the share done."""
    plan, store = plan.copy(), ArrayStore()
    sharers = {layer: group for group in layers.by_weight(plan.with_mode("integer", "weight-only")) for layer in group}
    tied = {decided.tied_to for decided in plan.layers.values()}
    recorded = [layer for layer, group in sharers.items() if layer.input in plan.profiles and _gains(plan, group, tied)]

    def fit(groups: list[tuple[list[Layer], list[Hessian]]]) -> None:
        """These read the same vectors, as the query, key and value of an attention do."""
        compensation, seen = None, [each for each in groups[0][1] if each.count]
        if not seen or not all(each.is_finite for each in seen):
            return
        for group, sums in groups:
            first, rounded = group[0], plan.layers[group[0]].weights
            if not rounded:
                continue
            weight = first.weight.load()
            if first.node.operator != "ConvTranspose" and "gptq" not in plan.config.skip:
                compensation = compensation or gptq.Compensation.of(reduce(add, (each.matrix() for each in seen)))
                integers = gptq.integers(first, weight, rounded.encoding, compensation)
                rounded = RoundedWeights(rounded.encoding, store.keep(integers), "gptq")
            for layer in sharers[first]:
                plan.update(layer, weights=rounded)
            for layer, each in zip(group, sums, strict=True):
                if plan.layers[layer].bias_shift is not None and each.count:
                    (exact, actual), restored = each.means, rounded.encoding.dequantize(rounded.integers.load())
                    plan.update(layer, bias_shift=layer.response(weight, exact) - layer.response(restored, actual))

    for batch in gathering.gather(plan, layers.by_weight(recorded), bench, samples, advance):
        alike = [list(groups) for _, groups in groupby(batch, itemgetter(1))]
        size = _COPIES * max(hessians.memory_of(group[0]) + group[0].weight.nbytes for group, _ in batch)
        side_by_side(fit, alike, bench.memory // 8 // size)
        del batch, alike
    return plan


def _gains(plan: QuantPlan, group: list[Layer], tied: Collection[Layer | None]) -> bool:
    """Blocks of 8 bits have too little error to repay the time, and a table has no use for its head's adjustments."""
    first = group[0]
    return first.regular and plan.layers[first].block_bits != 8 and first not in tied
