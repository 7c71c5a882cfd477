"""How much each tensor's error matters to the model's outputs."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from calib.core.histogram import Floats


@dataclass(frozen=True)
class Sensitivity:
    """Arrays by row."""

    gain: Floats
    """Noise at the model's outputs, as a share of their variance, for each unit of noise variance on the tensor.

    NaN where it is unknown.
    """
    rounded: NDArray[np.bool_]
    """Whether a quantizer would round the tensor."""


def average(parts: Sequence[Sensitivity | None], samples: Sequence[int]) -> Sensitivity | None:
    """The mean of several recordings' gains, weighted by their numbers of samples. None unless all have one.

    A recording of no samples has no say, and neither has one in a row whose gain it does not know.
    """
    known = [(part, count) for part, count in zip(parts, samples, strict=True) if count and part]
    if not known or len(known) < np.count_nonzero(samples):
        return None
    gains = np.stack([part.gain for part, _ in known])
    weights = np.array([[count] for _, count in known]) * ~np.isnan(gains)
    with np.errstate(invalid="ignore"):
        gain = np.nansum(gains * weights, axis=0) / weights.sum(axis=0)
    return Sensitivity(gain, np.logical_or.reduce([part.rounded for part, _ in known]))
