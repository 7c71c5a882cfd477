"""Estimate what rounding each tensor to 8 bits costs, quickly enough to do so for thousands."""

from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from calib.core.catalog import MASK_FLOOR
from calib.core.dump import Dump
from calib.core.histogram import Floats, Histogram

STEPS = 255
CEILING = 10 * np.log10(12 * STEPS**2)
"""The SQNR of values at the end of the range, with rounding's usual noise of step² / 12."""


class RoundingEstimates(NamedTuple):
    """By row, for 256 levels from a tensor's min to its max. NaN where there is no estimate."""

    sqnr: Floats
    """In dB, of the tensor itself."""
    output_noise: Floats
    """What its rounding adds to the model's outputs, as a share of their variance. NaN unless it would be rounded.

    It can be many dB off, as errors at different positions are not independent. So it ranks, and is no accuracy.
    """

    @property
    def harm(self) -> Floats:
        """Each tensor's share of the noise that all of them add to the outputs."""
        return np.asarray(self.output_noise / (np.nansum(self.output_noise) or 1))


def ordinary_rows(dump: Dump) -> NDArray[np.intp]:
    """The tensors that hold several values, are no constant, and have no mask's fill among their extremes."""
    low, high = dump.totals.extremes.T
    computed = np.array([not tensor.constant for tensor in dump.catalog.tensors], bool)
    masked = np.array([bool(tensor.mask_role) for tensor in dump.catalog.tensors], bool)
    return np.flatnonzero(computed & (low < high) & ~(masked & (np.maximum(-low, high) >= -MASK_FLOOR)))


def estimate(dump: Dump) -> RoundingEstimates:
    """For the `ordinary_rows` of a dump that has histograms. The output noise needs its sensitivity too."""
    # Sums of squares over a tensor's values, in units of its step.
    power, noise = np.full((2, len(dump.catalog.tensors)), np.nan)
    low, high = dump.totals.extremes.T
    with np.errstate(all="ignore"):  # Some bins are NaN, and none of those is ever in use.
        centres = Histogram(np.arange(1 << 16, dtype=np.uint16), np.empty(0, np.uint64)).centres().astype(np.float32)
        step = (np.maximum(high, 0) - np.minimum(low, 0)) / STEPS
        scales = (1 / step).tolist()
        for row in () if dump.minmax_only else ordinary_rows(dump).tolist():
            bins, counts = dump.totals.histograms[row]
            levels, weights = centres.take(bins) * scales[row], counts.view(np.int64).astype(np.float32)
            errors = levels - np.rint(levels)
            power[row], noise[row] = (levels * weights).dot(levels), (errors * weights).dot(errors)
        # A bin's centre that falls on a level says little of the values around it.
        sqnr = np.minimum(10 * np.log10(power / noise), CEILING)
        output_noise = np.full_like(sqnr, np.nan)
        if dump.sensitivity is not None:
            error_variance = noise * step**2 / dump.totals.counts[:, 0]
            reaching = dump.sensitivity.gain * error_variance
            output_noise = np.where(dump.sensitivity.rounded & np.isfinite(reaching), reaching, np.nan)
    return RoundingEstimates(sqnr, output_noise)
