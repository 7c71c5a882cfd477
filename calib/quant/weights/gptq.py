"""GPTQ: pass each weight's rounding error on to those not yet rounded, as far as their inputs are correlated."""

from typing import NamedTuple

import numpy as np

from calib.core.encoding import Array, Encoding
from calib.exec.stats.compiling import compiled
from calib.quant.graph.layers import Layer

_BATCH = 32
"""Within so many inputs, errors are passed on one by one. Between batches, a matrix product does it."""
_PIECE, _LEAST_OUTPUTS, _MOST_OUTPUTS = 1 << 17, 48, 512
"""Weights are rounded in pieces of about so many, with enough outputs to fill vectors and to make products fast."""


class Compensation(NamedTuple):
    """How the inputs of each part of a layer make up for each other's errors."""

    order: Array
    """(parts, size): the strongest inputs come first, since the rest can make up for those."""
    shares: Array
    """(parts, size, size), in that order: input j takes on shares[j, i] times the error of each input i before it."""

    @classmethod
    def of(cls, hessians: Array) -> "Compensation":
        """From the inputs' covariance within equal parts of each group's inputs and taps, as (parts, size, size)."""
        order = np.argsort(-np.einsum("bii->bi", hessians), axis=1, kind="stable")
        # With H = U D U' and U unit upper triangular, shares is U'. U is Cholesky's factor of H in reverse order.
        backwards = np.empty_like(hessians)
        for each, at, result in zip(hessians, order[:, ::-1], backwards, strict=True):
            each.take(at, 0).take(at, 1, out=result, mode="clip")  # The default mode would copy the result.
        factor = np.linalg.cholesky(backwards).astype(np.float32, copy=False)
        factor /= np.einsum("bii->bi", factor)[:, None].copy()
        return cls(order, np.ascontiguousarray(factor[:, ::-1, ::-1].swapaxes(1, 2)))


def integers(layer: Layer, weight: Array, encoding: Encoding, compensation: Compensation) -> Array:
    """The weights on `encoding`'s levels that change the layer's output least."""
    kernel = layer.kernel(weight)
    scales, zero_points = (layer.kernel(each)[..., 0] for each in _for_each_output(layer, encoding))
    result = np.empty_like(kernel, encoding.dtype)
    # Outputs do not affect each other. A few at a time stay in the cache, and take no copies of a large weight.
    step = max(_PIECE * kernel.shape[1] // kernel.size, min(compensation.order.shape[1], _MOST_OUTPUTS), _LEAST_OUTPUTS)
    for some in (np.s_[:, start : start + step] for start in range(0, kernel.shape[1], step)):
        result[some] = _levels(kernel[some], scales[some], zero_points[some], encoding, compensation)
    return np.ascontiguousarray(layer.from_kernel(result))


def _levels(kernel: Array, scales: Array, zero_points: Array, encoding: Encoding, compensation: Compensation) -> Array:
    """Of (groups, outputs, inputs, taps). The scales and zero points are (groups, outputs, blocks)."""
    (parts, size), (groups, outputs) = compensation.order.shape, kernel.shape[:2]
    # The scales and zero points get a row for each block of `matrix`'s rows, or else for each group.
    matrix, scales, zero_points = (
        np.ascontiguousarray(each.reshape(groups, outputs, -1).swapaxes(1, 2), np.float32).reshape(-1, outputs)
        for each in (kernel, scales, zero_points)
    )
    rows = compensation.order + size * np.arange(parts)[:, None]
    blocks = rows // (encoding.block.size if encoding.block else len(matrix) // groups)
    errors, levels = np.empty((parts, size, outputs), np.float32), np.empty(matrix.shape, np.int16)
    ends = np.array(encoding.levels, np.float32)
    for start in range(0, size, _BATCH):
        owed = compensation.shares[:, start : start + _BATCH, :start] @ errors[:, :start]
        _round_batch(start, owed, compensation.shares, matrix, rows, blocks, scales, zero_points, ends, errors, levels)
    return levels.reshape(groups, -1, outputs).swapaxes(1, 2).reshape(kernel.shape)


def _for_each_output(layer: Layer, encoding: Encoding) -> list[Array]:
    shape = [
        layer.weight.shape[at] if at == layer.axes.weight_output else n for at, n in enumerate(encoding.scale.shape)
    ]
    return [np.broadcast_to(each, shape) for each in (encoding.scale, encoding.zero_point)]


@compiled
def _round_batch(
    start: int,
    owed: Array,
    shares: Array,
    matrix: Array,
    rows: Array,
    blocks: Array,
    scales: Array,
    zero_points: Array,
    ends: Array,
    errors: Array,
    levels: Array,
) -> None:
    """Fill in `errors` and `levels` for the inputs from `start`. It rounds as `Encoding.quantize` does."""
    low, high = ends[0], ends[1]
    for part in range(owed.shape[0]):
        for at in range(start, start + owed.shape[1]):
            debt, error = owed[part, at - start], errors[part, at]
            for before in range(start, at):
                share, earlier = shares[part, at, before], errors[part, before]
                for j in range(len(debt)):
                    debt[j] += share * earlier[j]
            weights, result = matrix[rows[part, at]], levels[rows[part, at]]
            scale, zero_point = scales[blocks[part, at]], zero_points[blocks[part, at]]
            for j in range(len(debt)):
                debt[j] = min(max(np.rint((weights[j] + debt[j]) / scale[j]) + zero_point[j], low), high)
            for j in range(len(debt)):
                error[j] = weights[j] - (debt[j] - zero_point[j]) * scale[j]
            for j in range(len(debt)):
                result[j] = np.int32(debt[j])
