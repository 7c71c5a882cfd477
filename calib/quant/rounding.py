"""Choose the weights' scales, and make up in each bias for what rounding the weights does to the mean."""

import numpy as np

from calib.quant.drafting import Draft
from calib.quant.layers import Layer
from calib.quant.network import Array

_MOST_BIAS = 2.0**30
"""In steps. A bias is stored in 32 bits, on a grid that is the product of the input's and the weights'."""


def steps(largest: Array, limit: int) -> Array:
    """The scales that map these magnitudes to `limit`. None is so small that a product with another underflows."""
    typical = largest.max() or 1.0
    return np.asarray(np.where(largest > typical * 1e-12, largest, typical * 1e-6) / limit, np.float32).clip(1e-30)


def scales(draft: Draft, sharing: list[Layer]) -> Array:
    """For each output channel of layers that share their weights."""
    first, target = sharing[0], draft.subject.target
    kernel = first.kernel
    found = steps(np.maximum(kernel.max((2, 3)), -kernel.min((2, 3))).reshape(-1), target.weight_limit)
    for layer in sharing:
        if layer.node.operator != "MatMul" and layer.takes_bias and any(layer.node.inputs[2:]):
            bias = np.abs(layer.network.weights[layer.node.inputs[2]])
            found = np.maximum(found, bias / np.float32(target.step(*draft.ranges[layer.input]) * _MOST_BIAS))
    return found


def nearest(kernel: Array, sizes: Array) -> Array:
    """A kernel on its grid."""
    sizes = sizes.reshape(*kernel.shape[:2], 1, 1)
    rounded = kernel / sizes
    np.rint(rounded, out=rounded)
    rounded *= sizes
    return np.asarray(rounded)


def settle(draft: Draft, sharing: list[Layer]) -> Array:
    """Give the layers their final weights and biases, and return the weights' scales."""
    first = sharing[0]
    fit, kernel = draft.fits.get(first.name), first.kernel
    sizes = fit.scales if fit else scales(draft, sharing)
    for layer in sharing if draft.corrects_bias else ():
        # A bias is not worth an operation of its own.
        if not layer.has_free_bias:
            continue
        if fit:
            layer.add_bias(draft.fits[layer.name].bias)
        elif (known := draft.channels.get(layer.input)) and len(known.mean) == layer.channels:
            layer.add_bias(layer.response(kernel - nearest(kernel, sizes), known.mean))
    if fit:
        first.store(fit.kernel)
    return sizes
