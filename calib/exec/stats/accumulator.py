"""Gather what the recordings of many threads saw into one set of totals."""

from collections import Counter
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import xxhash

from calib.core import histogram, totals
from calib.core.dataset import Feed
from calib.core.histogram import Floats, Histogram
from calib.core.samples import SampleRows
from calib.core.totals import Totals
from calib.exec.plan.cache import Plan
from calib.exec.run.program import Program
from calib.exec.stats.observers import Recording, constant_statistics
from calib.exec.stats.tally import Tally


class Finished(NamedTuple):
    """One sample that has run."""

    position: int
    label: str
    padding: int
    digest: int
    first_nonfinite: int
    extremes: Floats
    """(tensors, 3): min, max and unmasked min."""


class Accumulator:
    """The totals of every sample added so far. One thread uses it at a time."""

    def __init__(self, plan: Plan) -> None:
        self.plan, self._tally = plan, Tally(plan.layout)
        self._extremes = np.full((len(plan.layout.targets), 2), np.nan)
        self._executions: Counter[Program] = Counter()

    def add(self, recording: Recording, samples: Sequence[Finished]) -> SampleRows:
        """Take in a recording of one or more samples, which leaves it empty, and give their rows for the dump."""
        self._tally.absorb(recording.tally)
        self._executions += recording.executions
        recording.executions.clear()
        positions, labels, paddings, digests, nonfinite, rows = zip(*samples, strict=True)
        stacked = np.stack(rows)
        extremes = stacked[..., :2].copy()
        self._extremes = totals.widest([self._extremes, totals.widest(extremes)])
        return SampleRows(
            np.zeros(len(samples), np.int64),
            np.array(positions, np.int64),
            np.array(labels, object),
            np.array(digests, np.uint64),
            np.array(paddings, np.int64),
            np.array(nonfinite, np.int64),
            extremes,
            stacked[:, list(self.plan.catalog.masked), 2],
        )

    def totals(self) -> Totals:
        """A snapshot, at a cost that does not depend on the number of samples."""
        tally, rows = self._tally, range(len(self._extremes))
        counts, histograms = tally.counts.copy(), [tally.histogram(row) for row in rows]
        channels = [tally.channel_ranges(row) for row in rows]
        executions = np.zeros(len(self.plan.catalog.subgraphs), np.uint64)
        for program, times in self._executions.items():
            executions[self.plan.subgraphs(program)] += np.uint64(times)
            constants = constant_statistics(self.plan, program)
            counts[constants.rows] += constants.counts * np.uint64(times)
            for row, once, ranges in zip(constants.rows, constants.histograms, constants.channels, strict=True):
                repeated = Histogram(once.bins, once.counts * np.uint64(times))
                histograms[row] = histogram.add([histograms[row], repeated]) if len(histograms[row].bins) else repeated
                channels[row] = totals.widest([channels[row], ranges]) if len(ranges) else ranges
        return Totals(self._extremes.copy(), counts, histograms, channels, executions)


def digest(feed: Feed) -> int:
    """A hash of a sample's inputs."""
    hashed = xxhash.xxh3_64()
    for name in sorted(feed):
        for value in feed[name] if isinstance(feed[name], list) else [feed[name]]:
            if isinstance(value, np.ndarray) and value.dtype != object:
                hashed.update(repr(value.shape).encode())
                hashed.update(value.reshape(-1).view(np.uint8).data)
            else:
                hashed.update(repr(value.tolist() if isinstance(value, np.ndarray) else value).encode())
    return hashed.intdigest()
