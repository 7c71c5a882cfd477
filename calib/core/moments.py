"""The count, mean and variance of each channel, and how they merge. A channel with no values has zeros."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from calib.core.histogram import Floats

COUNT, MEAN, VARIANCE = range(3)


def pool(
    count_a: Any, mean_a: Any, variance_a: Any, count_b: Any, mean_b: Any, variance_b: Any
) -> tuple[Any, Any, Any]:
    """The moments of two sets of values together, for numbers or arrays (Chan, Golub and LeVeque, 1979).

    Only the means are subtracted, so the variance stays accurate when the mean dwarfs the spread. An empty set changes
    no bit of the other's moments.
    """
    count = count_a + count_b
    share_b = count_b / (count + (count == 0))
    gap = mean_b - mean_a
    within = variance_a + (variance_b - variance_a) * share_b
    return count, mean_a + gap * share_b, within + (gap * share_b) * (gap * (1 - share_b))


def add(parts: Sequence[Floats]) -> Floats:
    """The (channels, 3) moments of all the parts' values."""
    total = parts[0]
    with np.errstate(over="ignore", invalid="ignore"):  # The square of a float64 may overflow.
        for part in parts[1:]:
            total = np.stack(pool(*total.T, *part.T), axis=1)
    return total
