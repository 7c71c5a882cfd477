"""Round the weights from the dump alone, and correct the biases while each layer's weights are loaded."""

from dataclasses import replace

import numpy as np

from calib.core.encoding import Array, Block, Encoding
from calib.exec.run.threads import side_by_side
from calib.quant.graph import layers
from calib.quant.graph.layers import Layer
from calib.quant.graph.storage import ArrayStore
from calib.quant.passes import bias_correction, channel_scaling
from calib.quant.plan import QuantPlan, RoundedWeights
from calib.quant.weights import error_diffusion, nearest, scale_search

MOST_HARM = 0.1
"""The predicted noise from one layer's 4-bit weights, as a share of the outputs' variance."""
_FOUR_BITS_WORSE = (255 / 15) ** 2
"""How many times as much noise a block has at 4 bits as at 8."""
_MOST_THREADS, _SIDE_BY_SIDE_BYTES, _SIDE_BY_SIDE_BLOCK_BYTES = 4, 4 << 20, 48 << 20
"""Weights up to this size are rounded on threads. Larger ones take turns, since each needs copies of itself. The limit
is higher for blocks, whose scales are slow to find."""


def run(plan: QuantPlan) -> None:
    """For every layer that is not in float."""
    store, groups = ArrayStore(), layers.by_weight(plan.with_mode("integer", "weight-only"))
    # On an NPU, a table has its integers already, since it shares its encoding with its output.
    wanted = [each for each in groups if not plan.layers[each[0]].tied_to and not plan.layers[each[0]].weights]
    wanted.sort(key=lambda sharing: -sharing[0].weight.nbytes)
    most = _SIDE_BY_SIDE_BLOCK_BYTES if plan.config.block_size else _SIDE_BY_SIDE_BYTES
    small = [sharing for sharing in wanted if sharing[0].weight.nbytes <= most]
    side_by_side(lambda sharing: _round(plan, sharing, store), small, _MOST_THREADS)
    for sharing in wanted:
        if not plan.layers[sharing[0]].weights:
            _round(plan, sharing, store)
    for lookups in groups:
        if head := plan.layers[lookups[0]].tied_to:
            _tie(plan, lookups, next(group for group in groups if head in group))


def widen_harmful(plan: QuantPlan) -> None:
    """Give 8 bits to each layer that alone would break the model at 4."""
    for sharing in layers.by_weight(layer for layer, decided in plan.layers.items() if decided.block_bits == 4):
        if sum(plan.layers[layer].weight_harm for layer in sharing) > MOST_HARM:
            widen(plan, sharing)


def widen(plan: QuantPlan, sharing: list[Layer]) -> None:
    """Give 8 bits to layers that had 4."""
    for layer in sharing:
        plan.update(layer, block_bits=8, weight_harm=plan.layers[layer].weight_harm / _FOUR_BITS_WORSE)
    _round(plan, sharing, ArrayStore())


def _round(plan: QuantPlan, sharing: list[Layer], store: ArrayStore) -> None:
    first, bits = sharing[0], plan.layers[sharing[0]].block_bits
    weight, method, worse = first.weight.load(), "nearest", 1.0
    block = Block(first.axes.weight_input, plan.config.block_size or 0)
    if bits == 4:
        power = None if "scale_search" in plan.config.skip else _importance(plan, sharing)
        encoding = scale_search.encoding(weight, block, power, weight.dtype.type)
        method, worse = method if power is None else "scale search", _against_8_bits(encoding, block)
    else:
        encoding = nearest.block_encoding(weight, block) if bits else nearest.encoding(plan, sharing, weight)
    if error_diffusion.applies(first) and "error_diffusion" not in plan.config.skip:
        integers, method = error_diffusion.integers(first, weight, encoding), "error diffusion"
    else:
        integers = encoding.quantize(weight)
    rounded = RoundedWeights(encoding, store.keep(integers), method)
    for layer in sharing:
        shift = bias_correction.shift(plan, layer, weight, rounded)
        plan.update(layer, weights=rounded, bias_shift=shift, weight_harm=plan.layers[layer].weight_harm * worse)


def _importance(plan: QuantPlan, sharing: list[Layer]) -> Array:
    power = channel_scaling.input_power(plan, sharing)
    return np.ones(sharing[0].inputs) if power is None else power


def _against_8_bits(encoding: Encoding, block: Block) -> float:
    """The noise of 4-bit blocks over that of 8 bits with one scale for each output, whose peak is about 8 steps."""
    steps = encoding.scale / encoding.scale.max()
    return float(np.square(steps).mean() / np.square(steps.max(block.axis) * 8 / 127).mean())


def _tie(plan: QuantPlan, lookups: list[Layer], heads: list[Layer]) -> None:
    """The table takes the head's integers. They are stored as the table has them, so that a row is quick to read."""
    rounded = plan.layers[heads[0]].weights
    assert rounded
    if heads[0].axes.weight_output:
        encoding = rounded.encoding
        block = encoding.block and encoding.block._replace(axis=1)
        turned = replace(encoding, scale=encoding.scale.T, zero_point=encoding.zero_point.T, block=block)
        table = RoundedWeights(turned, rounded.integers.transposed((1, 0)))
        for layer in heads:
            plan.update(layer, weights=rounded._replace(transpose_of=table))
        rounded = table
    for layer in lookups:
        plan.update(layer, weights=rounded)
