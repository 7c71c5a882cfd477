"""A histogram as a distribution whose values are spread evenly through each bin."""

import numpy as np

from calib.core.histogram import Floats, Histogram
from calib.core.ranges.grid import LARGEST


class Spread:
    """The bins at the ends are cut to the exact extremes, so values that pile up there stay where they are."""

    def __init__(self, histogram: Histogram, low: float, high: float) -> None:
        self.low, self.high = (min(max(end, -LARGEST), LARGEST) for end in (low, high))
        starts, stops = histogram.edges()
        self.starts, self.stops = starts.clip(self.low, self.high), stops.clip(self.low, self.high)
        self.shares = histogram.counts / histogram.counts.sum(dtype=np.float64)

    def below(self, points: Floats) -> Floats:
        """The share of the values that lie below each point."""
        through = np.cumsum(self.shares)
        at = np.searchsorted(self.stops, points).clip(max=len(through) - 1)
        widths = self.stops[at] - self.starts[at]
        beyond = np.divide(self.stops[at] - points, widths, out=1.0 * (points <= self.stops[at]), where=widths > 0)
        result: Floats = through[at] - self.shares[at] * beyond.clip(0, 1)
        return result
