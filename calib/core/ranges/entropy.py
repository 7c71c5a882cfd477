"""Search for the threshold at which quantizing loses the least information, as TensorRT's calibrator does."""

import numpy as np
from numpy.typing import NDArray

from calib.core.histogram import Floats
from calib.core.ranges.grid import Grid, Range
from calib.core.ranges.spread import Spread

BINS = 2048
STRIDE = 16
"""Every so many thresholds are tried first, then all those around the best."""
_NOTHING = 1e-14
"""A share this small is rounding noise."""


def search(spread: Spread, grid: Grid) -> Range:
    """Clip magnitudes where the Kullback-Leibler divergence between the clipped and the quantized values is least."""
    largest = max(-spread.low, spread.high)
    levels = 2**grid.bits // (2 if grid.symmetric or spread.low < 0 < spread.high else 1)
    if spread.low == spread.high or levels >= BINS:
        return spread.low, spread.high
    edges = np.linspace(0, largest, BINS + 1)[1:-1]
    shares = np.diff(spread.below(edges) - spread.below(-edges), prepend=0.0, append=1.0)
    shares[shares < _NOTHING] = 0
    # Zero is always a level. A spike there, as after a Relu, would otherwise decide the search.
    shares[0] = shares[1]
    coarse = np.arange(BINS, levels - 1, -STRIDE)
    near = coarse[_divergence(shares, coarse, levels).argmin()]
    fine = np.arange(min(near + STRIDE, BINS), max(near - STRIDE, levels) - 1, -1)
    threshold = largest * int(fine[_divergence(shares, fine, levels).argmin()]) / BINS
    return min(max(spread.low, -threshold), spread.high), max(min(spread.high, threshold), spread.low)


def _divergence(shares: Floats, kept: NDArray[np.int64], levels: int) -> Floats:
    """For each number of bins kept: the sum of p log(p / q), unnormalized.

    p is the kept bins, with all that is clipped in the last. q spreads each level's own share evenly over its bins in
    use. It is not scaled up to make good what was clipped, or keeping a single bin would look perfect.
    """
    mass, used, own = (np.append(0.0, np.cumsum(values)) for values in (shares, shares > 0, _log_times(shares, shares)))
    bounds = kept[:, None] * np.arange(levels + 1) // levels
    level_mass, level_used = np.diff(mass[bounds]), np.diff(used[bounds])
    last, clipped = shares[kept - 1], mass[-1] - mass[kept]
    level_used[:, -1] += (last == 0) & (clipped > 0)
    q = level_mass / np.maximum(level_used, 1)
    cross = _log_times(level_mass, q).sum(axis=1) + _log_times(clipped, q[:, -1])
    result: Floats = own[kept - 1] + _log_times(last + clipped, last + clipped) - cross
    return result


def _log_times(weights: Floats, values: Floats) -> Floats:
    result: Floats = weights * np.log(np.maximum(values, 1e-300))
    return result
