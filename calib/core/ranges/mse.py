"""The squared error of quantizing to a range, and the search for the least."""

import numpy as np
from numpy.typing import NDArray

from calib.core.histogram import Floats
from calib.core.ranges.grid import Grid, Range
from calib.core.ranges.spread import Spread

COARSE, FINE, LEADS = 32, 6, 3
"""The search tries `COARSE` widths, then `FINE` more around each of the best `LEADS`."""
EXACT_STEPS = 1 << 9
"""Finer steps than so many lie mostly within a bin, where the histogram cannot tell one grid from another."""
SLIVER, DOUBT = 0.005, 0.1
"""To clip under `SLIVER` of the width must promise to save `DOUBT` of the error: values may pile up at the very end."""

_SHARES = np.append(1 - np.geomspace(1e-5, 0.4, 24), np.geomspace(0.5, 1e-6, 40))
_OVERSHOOTS = np.append(0.0, np.geomspace(1e-16, 1, 200))


class Loss:
    """The mean squared error of rounding to the nearest level.

    Moving a value x up one step s, across the threshold t between two levels, saves 2s(x - t). So the error is that
    of rounding everything to zero, less 2s times the mean overshoot at each threshold: one look-up for each level.
    """

    def __init__(self, spread: Spread) -> None:
        starts, stops, shares = spread.starts, spread.stops, spread.shares
        negative = int(np.searchsorted(starts, 0.0))
        self.under = _Tail(-stops[:negative][::-1], -starts[:negative][::-1], shares[:negative][::-1])
        self.over = _Tail(starts[negative:], stops[negative:], shares[negative:])

    def __call__(self, lows: Floats, highs: Floats, steps: int) -> Floats:
        """For each range, which must hold zero and have a width."""
        scales = (highs - lows) / steps
        below = np.rint(-lows / scales)
        return self.under.error(scales, below, steps) + self.over.error(scales, steps - below, steps)


class _Tail:
    """The magnitudes on one side of zero. The overshoot at t is the mean of max(x - t, 0)."""

    def __init__(self, starts: Floats, stops: Floats, shares: Floats) -> None:
        self.end = float(stops[-1]) if len(stops) else 0.0
        # An empty bin past the end serves the thresholds that lie beyond every value.
        self._stops, self._widths = np.append(stops, self.end), np.append(stops - starts, 0.0)
        self._shares = np.append(shares, 0.0)
        centres = self._stops - self._widths / 2
        firsts = self._shares * centres
        seconds = firsts * centres + self._shares * self._widths**2 / 12
        self._power = float(seconds.sum())
        self._beyond, self._first, self._second = map(_after, (self._shares, firsts, seconds))

    def error(self, scales: Floats, levels: Floats, steps: int) -> Floats:
        """For each scale, this side's part of the error when it has so many levels."""
        if steps > EXACT_STEPS:
            # Values under half a step go to zero. The others within the range are off by a uniform share of a step.
            (moved, _, second), (clipped, _, _) = self._moments(scales / 2), self._moments(scales * (levels + 0.5))
            return self._power - second + (moved - clipped) * scales**2 / 12 + self.clipped(scales * levels)
        halves = np.arange(0.5, levels.max())
        thresholds = scales[:, None] * halves
        at, own, _, centres = self._split(thresholds)
        overshoots = self._first[at] + own * centres - (self._beyond[at] + own) * thresholds
        errors: Floats = self._power - 2 * scales * overshoots.sum(axis=1, where=halves < levels[:, None])
        return np.maximum(errors, 0.0)

    def clipped(self, thresholds: Floats) -> Floats:
        """The mean squared error of clipping alone."""
        share, first, second = self._moments(thresholds)
        return np.maximum(second - thresholds * (2 * first - thresholds * share), 0.0)

    def cut(self, overshoots: Floats) -> Floats:
        """The thresholds that have these overshoots."""
        edges = np.append(0.0, self._stops)
        at_edges = np.append(self._moments(edges[:1])[1], self._first - self._beyond * self._stops)
        return np.asarray(np.interp(overshoots, at_edges[::-1], edges[::-1]))

    def _moments(self, thresholds: Floats) -> tuple[Floats, Floats, Floats]:
        """The means of 1, x and x squared, where the values below a threshold count as nothing."""
        at, own, widths, centres = self._split(thresholds)
        second = self._second[at] + own * (centres * centres + widths * widths / 12)
        return self._beyond[at] + own, self._first[at] + own * centres, second

    def _split(self, thresholds: Floats) -> tuple[NDArray[np.intp], Floats, Floats, Floats]:
        """The first bin that reaches each threshold, and the share, width and centre of its part beyond that."""
        at = np.searchsorted(self._stops[:-1], thresholds)
        stops, whole = self._stops[at], self._widths[at]
        widths = np.minimum(stops - thresholds, whole)
        parts = np.divide(widths, whole, out=np.ones_like(widths), where=whole > 0)
        return at, self._shares[at] * parts, widths, stops - widths / 2


def _after(values: Floats) -> Floats:
    return np.append(np.cumsum(values[:0:-1])[::-1], 0.0)


def search(spread: Spread, grid: Grid) -> Range:
    """Find the best width. For any width, the best split between the two ends clips the same overshoot from each."""
    loss = Loss(spread)
    under, over = loss.under, loss.over
    whole = 2 * max(under.end, over.end) if grid.symmetric else under.end + over.end
    if spread.low == spread.high or not whole:
        return spread.low, spread.high
    unders, overs = (tail.cut(_OVERSHOOTS * whole)[::-1] for tail in (under, over))
    unders[-1], overs[-1] = under.end, over.end

    def place(widths: Floats) -> tuple[Floats, Floats]:
        below = widths / 2 if grid.symmetric else np.interp(widths, unders + overs, unders)
        return 0.0 - below, widths - below

    def errors(widths: Floats) -> Floats:
        return loss(*place(widths), grid.steps) * (1 + DOUBT * ((widths < whole) & (widths > (1 - SLIVER) * whole)))

    # Rounding costs at most half a step. A width that loses more than that by clipping alone cannot be the best.
    lows, highs = place(whole * _SHARES)
    hopeless = under.clipped(-lows) + over.clipped(highs) > (whole / grid.steps) ** 2
    least = whole * _SHARES[hopeless.argmax() if hopeless.any() else -1]
    if grid.power_of_two:
        powers = np.arange(np.ceil(np.log2(whole / grid.steps)), np.floor(np.log2(least / grid.steps)) - 1, -1)
        widths = grid.steps * 2.0**powers
        # Just inside the best, since the grid rounds a scale up.
        best = widths[errors(widths).argmin()] * (1 - 1e-9)
    else:
        coarse = whole * np.geomspace(1, least / whole, COARSE)
        found = errors(coarse)
        nudges = (coarse[1] / whole) ** np.linspace(-1, 1, FINE + 2)[1:-1]
        fine = np.minimum(np.outer(coarse[np.argsort(found, kind="stable")[:LEADS]], nudges).ravel(), whole)
        best = np.append(coarse, fine)[np.append(found, errors(fine)).argmin()]
    low, high = (float(end[0]) for end in place(np.array([best])))
    return min(max(low, spread.low), spread.high), max(min(high, spread.high), spread.low)
