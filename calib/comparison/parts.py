"""Judge an output that joins parts of very different scale, such as boxes and confidences, by its worst part."""

from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from calib.core.metrics import decibels

_GAP = 16
"""Channels whose sizes are this many times apart, with none in between, belong to different parts."""
_SPARSE = 0.02
"""Among channels that all lie between 0 and 1, scores have a mean below this, and coordinates above."""
_ENOUGH = 8
"""With fewer values than this, a channel's mean cannot be told from its signal."""


class OutputPart(NamedTuple):
    """Channels of like scale."""

    signal: float
    noise: float
    channels: NDArray[np.intp]
    scores: bool

    @property
    def sqnr(self) -> float:
        """In dB."""
        return decibels(self.signal, self.noise)


class ChannelSums:
    """Sums for each slice of an output along one axis."""

    def __init__(self, wanted: NDArray[Any], actual: NDArray[Any], axis: int) -> None:
        ours, theirs = (np.moveaxis(a, axis, 0).reshape(a.shape[axis], -1) for a in (wanted, actual))
        ours = ours.astype(np.float64)
        with np.errstate(all="ignore"):
            difference = theirs - ours
            squares = [np.einsum("ij,ij->i", rows, rows) for rows in (ours, difference)]
            self.sums = np.stack([ours.sum(axis=1), *squares])
        self.count = ours.shape[1]
        self.bounded = (ours.min(axis=1) >= 0) & (ours.max(axis=1) <= 1)

    def merge(self, other: "ChannelSums") -> None:
        """Add the sums of another sample with as many channels."""
        self.sums, self.count = self.sums + other.sums, self.count + other.count
        self.bounded = self.bounded & other.bounded

    def parts(self, has_scores: bool) -> list[OutputPart]:
        """Two or more parts, or none if the channels are of one scale."""
        total, energy, noise = self.sums
        scores = self.bounded & has_scores
        if scores.all():
            scores &= total / self.count < _SPARSE
        # Scores are one part however their sizes differ: a class that never appears has no signal to speak of.
        rest = np.flatnonzero(~scores & (energy > 0) & np.isfinite(energy))
        rest = rest[np.argsort(energy[rest])]
        groups = np.split(rest, np.flatnonzero(energy[rest[1:]] > _GAP**2 * energy[rest[:-1]]) + 1)
        groups = [group for group in (*groups, np.flatnonzero(scores)) if len(group)]
        found = []
        for group in groups if len(groups) > 1 else ():
            whole = energy[group].sum()
            spread = whole - np.square(total[group]).sum() / self.count
            signal = spread if self.count >= _ENOUGH and spread > 1e-9 * whole else whole
            found.append(OutputPart(signal, noise[group].sum(), np.sort(group), bool(scores[group[0]])))
        return found
