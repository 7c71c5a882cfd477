"""Gather what the recordings of many threads saw into one set of totals."""

from collections import Counter
from collections.abc import Sequence
from itertools import pairwise
from typing import NamedTuple

import numpy as np

from calib.core import histogram, shapes, totals
from calib.core.dataset import Feed
from calib.core.histogram import Floats, Histogram
from calib.core.samples import SampleRows
from calib.core.shapes import InputShapes, ShapeRange
from calib.core.totals import Totals
from calib.exec.run.execution_plan import ExecutionPlan
from calib.exec.run.program import Program
from calib.exec.stats import scanning
from calib.exec.stats.kernel import SampleTally
from calib.exec.stats.observers import Recording, constant_statistics
from calib.exec.stats.tally import Tally


class Finished(NamedTuple):
    """One sample that has run."""

    position: int
    label: str
    padding: int
    digest: int
    tally: SampleTally
    shapes: InputShapes


class Accumulator:
    """The totals of every sample added so far. One thread uses it at a time.

    Moments are pooled one sample at a time and in order, so that how samples were batched changes no bit of them. For
    the same reason a resumed run starts from the `moments` that it saved.
    """

    def __init__(self, plan: ExecutionPlan, moments: Sequence[Floats] | None = None) -> None:
        self.plan, self._tally = plan, Tally(plan.layout)
        self._extremes = np.full((len(plan.layout.rows), 2), np.nan)
        self._moments = np.zeros((3, plan.layout.channel_starts[-1]))
        if moments:
            self._moments[:] = np.concatenate(moments).T
        self._shapes: InputShapes = {}
        self._executions: Counter[Program] = Counter()

    def add(self, recording: Recording, samples: Sequence[Finished]) -> SampleRows:
        """Take in a recording of one or more samples, which leaves it empty, and give their rows for the dump."""
        self._tally.absorb(recording.tally)
        self._executions += recording.executions
        recording.executions.clear()
        positions, labels, paddings, digests, tallies, seen = zip(*samples, strict=True)
        for tally in tallies:
            scanning.move_moments(self.plan.layout.links, tally.moments, self._moments)
            recording.spare_moments.append(tally.moments)
        self._shapes = shapes.add([self._shapes, *(each for each in seen if each != self._shapes)])
        stacked = np.stack([tally.extremes for tally in tallies])
        extremes = stacked[..., :2].copy()
        self._extremes = totals.widest([self._extremes, totals.widest(extremes)])
        return SampleRows(
            np.zeros(len(samples), np.int64),
            np.array(positions, np.int64),
            np.array(labels, object),
            np.array(digests, np.uint64),
            np.array(paddings, np.int64),
            np.concatenate([tally.first_nonfinite for tally in tallies]),
            extremes,
            stacked[:, list(self.plan.catalog.masked), 2],
        )

    def totals(self) -> Totals:
        """A snapshot, at a cost that does not depend on the number of samples."""
        tally, rows = self._tally, range(len(self._extremes))
        counts, histograms = tally.counts.copy(), [tally.histogram(row) for row in rows]
        executions = np.zeros(len(self.plan.catalog.subgraphs), np.uint64)
        for program, times in self._executions.items():
            executions[self.plan.subgraphs(program)] += np.uint64(times)
            constants = constant_statistics(self.plan, program)
            counts[constants.rows] += constants.counts * np.uint64(times)
            for row, once in zip(constants.rows, constants.histograms, strict=True):
                repeated = Histogram(once.bins, once.counts * np.uint64(times))
                histograms[row] = histogram.add([histograms[row], repeated]) if len(histograms[row].bins) else repeated
        spans = [slice(*span) for span in pairwise(self.plan.layout.channel_starts.tolist())]
        ranges, moments = tally.channel_ranges(), self._moments.T.copy()
        return Totals(
            self._extremes.copy(),
            counts,
            histograms,
            [ranges[span] for span in spans],
            executions,
            [moments[span] for span in spans],
            self._shapes,
        )


def input_shapes(feed: Feed) -> InputShapes:
    """Those of one sample's tensors."""
    return {name: ShapeRange(v.shape, v.shape) for name, v in feed.items() if isinstance(v, np.ndarray)}
