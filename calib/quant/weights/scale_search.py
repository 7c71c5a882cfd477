"""Choose each block's scale and zero point for the least error, weighted by the mean square of each weight's input."""

import numpy as np

from calib.core.encoding import Array, Block, Encoding
from calib.exec.stats.compiling import compiled

_TOP = 15
_STRETCHES = np.linspace(0.9, 1.25, 15, dtype=np.float32)
"""A block's range is stretched over so many times the 15 steps. Past 1, its extremes are clipped."""
_COLUMNS = 256
"""So many blocks are searched side by side, in vector registers."""


def encoding(weight: Array, block: Block, importance: Array | None, dtype: type[np.floating]) -> Encoding:
    """4 bits for a matrix. `importance` lies along the block's axis; without it each block just spans its range.

    `dtype` is the type in which the model will hold the scales.
    """
    matrix = np.ascontiguousarray(weight.swapaxes(0, block.axis), np.float32)
    shape = (-(-len(matrix) // block.size), matrix.shape[1])
    scale, zero_point = np.empty(shape, np.float32), np.empty(shape, np.uint8)
    stretches = np.ones(1, np.float32) if importance is None else _STRETCHES
    shares = np.ones(len(matrix)) if importance is None else importance / (importance.max() or 1) + 1e-12
    scratch = np.empty((block.size + 10, _COLUMNS), np.float32)
    _search(matrix, shares.astype(np.float32), block.size, stretches, scale, zero_point, scratch)
    return Encoding.of_blocks(scale.swapaxes(0, block.axis), zero_point.swapaxes(0, block.axis), 4, block, dtype)


@compiled
def _search(
    matrix: Array, importance: Array, size: int, stretches: Array, scales: Array, zero_points: Array, scratch: Array
) -> None:
    """For levels q of weights w with importance m, the best scale is sum(m q w) / sum(m q q).

    It lowers the squared error from sum(m w w) by sum(m q w)^2 / sum(m q q), which is the candidate's score.
    """
    zero, top = np.float32(0), np.float32(_TOP)
    low, high, step, middle, zeros = scratch[0], scratch[1], scratch[2], scratch[3], scratch[4]
    products, squares, best, best_scale, best_zero = scratch[5], scratch[6], scratch[7], scratch[8], scratch[9]
    for block in range(scales.shape[0]):
        first = block * size
        rows = min(size, matrix.shape[0] - first)
        for start in range(0, matrix.shape[1], _COLUMNS):
            count = min(_COLUMNS, matrix.shape[1] - start)
            for j in range(count):
                low[j] = high[j] = best[j] = best_zero[j] = zero
                best_scale[j] = 1
            for i in range(rows):
                row = matrix[first + i, start : start + count]
                for j in range(count):
                    low[j], high[j] = min(low[j], row[j]), max(high[j], row[j])
            for j in range(count):
                step[j] = max((high[j] - low[j]) / top, np.float32(1e-30))
                middle[j] = (high[j] + low[j]) / (step[j] + step[j])
            for i in range(rows):
                row, steps = matrix[first + i, start : start + count], scratch[10 + i]
                for j in range(count):
                    steps[j] = row[j] / step[j]
            for candidate in range(2 * len(stretches)):
                # Each stretch is tried with the zero point rounded down and up.
                stretch, centre = stretches[candidate // 2], np.float32(_TOP / 2 - 0.5 + candidate % 2)
                for j in range(count):
                    zeros[j] = min(max(np.rint(centre - middle[j] * stretch), zero), top)
                    products[j] = squares[j] = zero
                for i in range(rows):
                    steps, share = scratch[10 + i], importance[first + i]
                    for j in range(count):
                        level = min(max(np.rint(steps[j] * stretch), -zeros[j]), top - zeros[j])
                        products[j] += share * level * steps[j]
                        squares[j] += share * level * level
                for j in range(count):
                    ratio = products[j] / max(squares[j], np.float32(1e-30))
                    better = ratio * products[j] > best[j]
                    best_scale[j] = ratio if better else best_scale[j]
                    best_zero[j] = zeros[j] if better else best_zero[j]
                    best[j] = max(best[j], ratio * products[j])
            for j in range(count):
                scales[block, start + j] = best_scale[j] * step[j]
                zero_points[block, start + j] = best_zero[j]
