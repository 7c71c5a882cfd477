"""The observer that reduces a running program's tensors to statistics."""

from collections import Counter
from collections.abc import Sequence
from itertools import groupby
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from calib.core.histogram import Floats, Histogram
from calib.exec.plan.schedule import Taps
from calib.exec.run.execution_plan import ExecutionPlan
from calib.exec.run.program import Program, tapped_arrays
from calib.exec.stats.kernel import SampleTally
from calib.exec.stats.tally import Tally


class Constants(NamedTuple):
    """The statistics of a program's constants over one execution."""

    rows: NDArray[np.int64]
    sample: Floats
    counts: NDArray[np.uint64]
    histograms: list[Histogram]


class Recording:
    """Reduces what it sees into a tally, and into a row for the current sample."""

    def __init__(self, plan: ExecutionPlan) -> None:
        self.plan, self.tally = plan, Tally(plan.layout)
        self.executions: Counter[Program] = Counter()
        self.spare_moments: list[Floats] = []
        """Zeroed arrays that earlier samples are done with. New ones would cost a page fault every few channels."""

    def begin_sample(self) -> None:
        """Start a new `sample`."""
        layout = self.plan.layout
        moments = self.spare_moments.pop() if self.spare_moments else np.zeros((3, layout.slots))
        self.sample = SampleTally(np.full((len(layout.rows), 3), np.nan), np.full(1, -1), moments)

    def enter(self, program: Program) -> None:
        self.executions[program] += 1
        constants = constant_statistics(self.plan, program)
        if len(constants.rows):
            self.sample.extremes[constants.rows] = constants.sample

    def observe(self, taps: Taps, values: Sequence[Any]) -> None:
        if taps.plain:
            self.tally.add(taps.numbers, values, False, self.sample)
            return
        for ready, group in groupby(tapped_arrays(taps, values), lambda pair: pair[1].dtype == np.float32):
            # One call takes all that need no wider copy. The others are copied one at a time, to spare memory.
            for some in [list(group)] if ready else ([pair] for pair in group):
                wide = some[0][1].itemsize == 8
                arrays = [np.ascontiguousarray(array, np.float64 if wide else np.float32) for _, array in some]
                self.tally.add(taps.numbers[[position for position, _ in some]], arrays, wide, self.sample)


def constant_statistics(plan: ExecutionPlan, program: Program) -> Constants:
    """Reduce a program's constants, the first time that it runs."""
    if program not in plan.constants:
        with plan.lock:
            if program not in plan.constants:
                plan.constants[program] = _reduce_constants(plan, program)
    constants: Constants = plan.constants[program]
    return constants


def _reduce_constants(plan: ExecutionPlan, program: Program) -> Constants:
    recording, rows = Recording(plan), []
    recording.begin_sample()
    for taps, values in program.constant_values():
        recording.observe(taps, values)
        rows += [row for tap in taps.numbers for row in plan.tap_rows[tap]]
    tally = recording.tally
    histograms = [tally.histogram(row) for row in rows]
    return Constants(np.array(rows, np.int64), recording.sample.extremes[rows], tally.counts[rows], histograms)
