"""Estimate what each tensor loses at 8 bits, quickly enough to do so for thousands."""

import numpy as np
from numpy.typing import NDArray

from calib.core.catalog import MASK_FLOOR
from calib.core.dump import Dump
from calib.core.histogram import Floats, Histogram

CEILING = 10 * np.log10(12 * 255**2)
"""The SQNR of values at the end of the range, with rounding's usual noise."""


def ordinary_rows(dump: Dump) -> NDArray[np.intp]:
    """The tensors that hold several values, are no constant, and have no mask's fill among their extremes."""
    low, high = dump.totals.extremes.T
    computed = np.array([not tensor.constant for tensor in dump.catalog.tensors], bool)
    masked = np.array([bool(tensor.mask_role) for tensor in dump.catalog.tensors], bool)
    return np.flatnonzero(computed & (low < high) & ~(masked & (np.maximum(-low, high) >= -MASK_FLOOR)))


def estimate(dump: Dump) -> Floats:
    """By row, the SQNR in dB with 256 levels from min to max. NaN but for `ordinary_rows` that have a histogram."""
    power, noise = np.full((2, len(dump.catalog.tensors)), np.nan)
    low, high = dump.totals.extremes.T
    with np.errstate(all="ignore"):  # Some bins are NaN, and none of those is ever in use.
        centres = Histogram(np.arange(1 << 16, dtype=np.uint16), np.empty(0, np.uint64)).centres().astype(np.float32)
        scales = (255 / (np.maximum(high, 0) - np.minimum(low, 0))).tolist()
        for row in () if dump.minmax_only else ordinary_rows(dump).tolist():
            bins, counts = dump.totals.histograms[row]
            steps, weights = centres.take(bins) * scales[row], counts.view(np.int64).astype(np.float32)
            errors = steps - np.rint(steps)
            power[row], noise[row] = (steps * weights).dot(steps), (errors * weights).dot(errors)
        # A bin's centre that falls on a level says little of the values around it.
        return np.asarray(np.minimum(10 * np.log10(power / noise), CEILING))
