"""GPTQ: pass each weight's rounding error on to those not yet rounded, as far as their inputs are correlated."""

import numpy as np

from calib.core.encoding import Array, Encoding
from calib.quant.graph.constant import Constant
from calib.quant.graph.layers import Layer
from calib.quant.plan import RoundedWeights

_BATCH = 64


def rounded(layer: Layer, weight: Array, encoding: Encoding, hessians: Array) -> RoundedWeights:
    """The weights on `encoding`'s levels that change the layer's output least.

    `hessians` is (blocks, size, size): the inputs' covariance, within equal blocks of each group's inputs and taps.
    """
    kernel = layer.kernel(weight / encoding.scale)
    groups, outputs = kernel.shape[:2]
    blocks, size = hessians.shape[:2]
    # As (blocks, inputs, outputs), in steps, with the strongest inputs first: the rest can make up for those.
    steps = kernel.reshape(groups, outputs, -1, size).transpose(0, 2, 3, 1).reshape(blocks, size, outputs)
    each, order = np.arange(blocks)[:, None], np.argsort(-np.einsum("bii->bi", hessians), axis=1, kind="stable")
    steps = steps[each, order]
    # With H = U D U' and U unit upper triangular, input j makes up for the sum over i < j of U[i, j] * error[i].
    backwards = order[:, ::-1]
    factor = np.linalg.cholesky(hessians[each[..., None], backwards[:, :, None], backwards[:, None, :]])[:, ::-1, ::-1]
    shares = np.ascontiguousarray((factor / np.einsum("bii->bi", factor)[:, None]).swapaxes(1, 2), np.float32)
    errors, unit = np.zeros_like(steps), Encoding.of_scale(np.array(1.0), encoding.dtype, encoding.levels[1])
    integers = np.zeros(steps.shape, encoding.dtype)
    for start in range(0, size, _BATCH):
        wanted = steps[:, start : start + _BATCH] + shares[:, start : start + _BATCH, :start] @ errors[:, :start]
        for at in range(start, min(start + _BATCH, size)):
            owed = shares[:, at : at + 1, start:at] @ errors[:, start:at]
            integers[:, at] = unit.quantize(wanted[:, at - start] + owed[:, 0])
            errors[:, at] = steps[:, at] - integers[:, at]
    restored = integers[each, np.argsort(order, axis=1)].reshape(groups, -1, size, outputs).transpose(0, 3, 1, 2)
    return RoundedWeights(encoding, Constant.of(np.ascontiguousarray(layer.from_kernel(restored))), "gptq")
