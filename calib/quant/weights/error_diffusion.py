"""Round a convolution's taps so that their errors cancel, with no data.

Neighbouring pixels are alike, so what counts is the sum of a kernel's errors. This is GPTQ with that assumed.
"""

import numpy as np

from calib.core.encoding import Array, Encoding
from calib.quant.graph.layers import Layer
from calib.quant.weights import gptq

CORRELATION = 0.8
"""Between the values of one channel at neighbouring positions."""
_MOST_TAPS = 128


def applies(layer: Layer) -> bool:
    """To pictures and volumes. Along a sound wave, neighbours may as well be opposites."""
    is_picture = layer.node.operator == "Conv" and layer.weight.ndim > 3 and min(layer.weight.shape[2:]) > 1
    return is_picture and layer.taps <= _MOST_TAPS


def correlation(layer: Layer) -> Array:
    """(taps, taps): how alike the values are taken to be that meet any two taps of a kernel."""
    taps = layer.weight.shape[2:]
    places = np.indices(taps).reshape(len(taps), -1).T * layer.node.attribute("dilations", 1)
    return np.asarray(CORRELATION ** np.linalg.norm(places[:, None] - places, axis=2))


def integers(layer: Layer, weight: Array, encoding: Encoding) -> Array:
    """The weights on `encoding`'s levels."""
    one = gptq.Compensation.of(correlation(layer)[None])
    return gptq.integers(layer, weight, encoding, gptq.Compensation(*(each.repeat(layer.inputs, 0) for each in one)))
