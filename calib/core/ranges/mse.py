"""The squared error of quantizing to a range, and the search for the least."""

import numpy as np

from calib.core.histogram import Floats
from calib.core.ranges.grid import Grid, Range
from calib.core.ranges.spread import Spread

COARSE, FINE, LEADS = 40, 8, 3
"""The search tries `COARSE` widths, then `FINE` more around each of the best `LEADS`."""
EXACT_BITS = 10
"""Finer steps than this lie mostly within a bin, where the histogram cannot tell one grid from another."""


class Loss:
    """The mean squared error of rounding to the nearest level.

    Moving a value x up one step s, across the threshold t between two levels, saves 2s(x - t). So the error is that
    of rounding everything to zero, less 2s times the mean overshoot at each threshold: one look-up for each level.
    """

    def __init__(self, spread: Spread) -> None:
        self.spread = spread
        starts, stops, shares = spread.starts, spread.stops, spread.shares
        self._power = float((shares * (starts * starts + starts * stops + stops * stops)).sum()) / 3
        negative = int(np.searchsorted(starts, 0.0))
        self.under = _Tail(-stops[:negative][::-1], -starts[:negative][::-1], shares[:negative][::-1])
        self.over = _Tail(starts[negative:], stops[negative:], shares[negative:])

    def __call__(self, lows: Floats, highs: Floats, steps: int) -> Floats:
        """For each range, which must hold zero and have a width."""
        scales = (highs - lows) / steps
        below = np.rint(-lows / scales)
        saved = self.under.total(scales, below) + self.over.total(scales, steps - below)
        return np.maximum(self._power - 2 * scales * saved, 0.0)


class _Tail:
    """The magnitudes on one side of zero. The overshoot at t is the mean of max(x - t, 0)."""

    def __init__(self, starts: Floats, stops: Floats, shares: Floats) -> None:
        self.end = float(stops[-1]) if len(stops) else 0.0
        # An empty bin past the end serves the thresholds that lie beyond every value.
        self._stops, self._widths = np.append(stops, self.end), np.append(stops - starts, 0.0)
        self._shares = np.append(shares, 0.0)
        self._beyond = _after(self._shares)
        self._overshoot = _after(self._shares * (self._stops - self._widths / 2)) - self._beyond * self._stops
        self._density = self._shares / np.where(self._widths > 0, self._widths, 1.0)

    def total(self, scales: Floats, levels: Floats) -> Floats:
        """For each scale, the sum of the overshoots at the thresholds of so many levels."""
        halves = np.arange(0.5, levels.max())
        thresholds = scales[:, None] * halves
        at = np.searchsorted(self._stops[:-1], thresholds)
        back = self._stops[at] - thresholds
        inside = np.minimum(back, self._widths[at])
        own = self._density[at] * inside * inside / 2 + self._shares[at] * (back - inside / 2) * (back > inside)
        own -= self._density[at] * inside * inside / 2 * (back > inside)
        overshoots = self._overshoot[at] + self._beyond[at] * back + own
        result: Floats = overshoots.sum(axis=1, where=halves < levels[:, None])
        return result

    def cut(self, overshoots: Floats) -> Floats:
        """The thresholds that have these overshoots."""
        return np.interp(overshoots, self._overshoot[::-1], self._stops[::-1], right=0.0)


def _after(values: Floats) -> Floats:
    return np.append(np.cumsum(values[:0:-1])[::-1], 0.0)


def search(spread: Spread, grid: Grid) -> Range:
    loss = Loss(spread)
    whole = loss.under.end + loss.over.end
    if not whole:
        return spread.low, spread.high
    overshoots = np.append(0.0, np.geomspace(1e-14, 1, 200) * whole)
    unders, overs = loss.under.cut(overshoots), loss.over.cut(overshoots)
    widths = whole * np.geomspace(1, 1 / 16, COARSE)
    under = np.interp(widths, (unders + overs)[::-1], unders[::-1])
    best = int(loss(-under, widths - under, grid.steps).argmin())
    return max(spread.low, -float(under[best])), min(spread.high, float(widths[best] - under[best]))
