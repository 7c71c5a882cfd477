"""Round each weight to the nearest level, with a scale for each output channel or each block."""

import numpy as np

from calib.core.encoding import Array, Block, Encoding
from calib.quant.graph.constant import along, peaks
from calib.quant.graph.layers import Layer
from calib.quant.plan import QuantPlan

MOST_BIAS = 2.0**30
"""In steps. A bias is stored in 32 bits, on a grid that is the product of the input's and the weights'."""


def encoding(plan: QuantPlan, sharing: list[Layer], weight: Array) -> Encoding:
    """For layers that share these weights. The largest of each channel gets the last level."""
    integer = [layer for layer in sharing if plan.layers[layer].mode == "integer"]
    inputs = [plan.input_encoding(layer) for layer in integer]
    limit = plan.target.weight_limit if any(each.bits == 8 for each in inputs) else 127
    # An NPU takes scales by channel only for the plain kinds of layer.
    whole = plan.config.per_tensor or (plan.target.all_integer and not (sharing[0].regular and sharing[0].side))
    chosen = Encoding.of_peaks(peaks(weight, tuple(range(weight.ndim)) if whole else sharing[0].summed_axes), limit)
    scale = chosen.scale
    for layer, source in zip(integer, inputs, strict=True):
        if (bias := layer.bias) is not None and plan.target.integer_bias and not source.dynamic:
            # The input may yet be widened, and the weights are not rounded anew for that.
            finest = source.scale / (257 if plan.config.mixed and source.bits == 8 else 1)
            least = np.abs(bias).max(None if whole else (), keepdims=True) / (finest * MOST_BIAS)
            scale = np.maximum(scale, along(least, layer.axes.weight_output or 0, weight.ndim))
    return Encoding.of_scale(scale, chosen.dtype, limit)


def block_encoding(weight: Array, block: Block) -> Encoding:
    """8 bits about a zero point of 128. The largest weight of each block gets the last level."""
    parts = np.split(weight, range(block.size, weight.shape[block.axis], block.size), block.axis)
    scale = np.concatenate([peaks(part, (block.axis,)) for part in parts], block.axis, dtype=np.float32) / 127
    return Encoding.of_blocks(scale, np.full(scale.shape, 128, np.uint8), 8, block, weight.dtype.type)
