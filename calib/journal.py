"""Gather a run's results in order, and keep them safe on disk while it lasts."""

import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from itertools import chain
from typing import Any, NamedTuple

from calib import interrupts
from calib.core import blocks, samples, totals
from calib.core.dataset import Feed
from calib.core.errors import CalibError
from calib.core.samples import SampleRows
from calib.core.totals import Totals
from calib.exec.accumulator import Accumulator
from calib.exec.plan import Plan
from calib.exec.workers import Batch
from calib.io.checkpoint import Checkpoint, Progress

SHORTEST_WAIT, LONGEST_WAIT = 4.0, 20.0
"""Seconds between checkpoints."""
WAIT_PER_COST = 100
"""Within those bounds, checkpoints take one part in so many of the time."""


class Part(NamedTuple):
    """The results of consecutive samples that ran elsewhere."""

    totals: Totals
    rows: SampleRows
    carried: Feed


class Journal:
    """The results of the first `samples` of a run, in memory."""

    def __init__(self, plan: Plan) -> None:
        self.samples = 0
        self.carried: Feed = {}
        """The state for the sample that follows."""
        self._catalog, self._accumulator = plan.catalog, Accumulator(plan)
        self._earlier: list[Totals] = []
        """The sum, if there is one, of what did not pass through the accumulator."""
        self._rows: list[SampleRows] = []

    def add(self, results: Batch | Part) -> None:
        """Take in the samples that come next."""
        if isinstance(results, Batch):
            rows = self._accumulator.add(results.recording, results.samples)
        else:
            rows, self._earlier = results.rows, [totals.add([*self._earlier, results.totals])]
        self._rows.append(rows)
        self.samples += len(rows)
        self.carried = results.carried

    def totals(self) -> Totals:
        """Of all the samples."""
        own = self._accumulator.totals()
        return totals.add([*self._earlier, own]) if self._earlier else own

    def rows(self) -> SampleRows:
        """Those that are in memory."""
        return samples.concatenate(self._rows) if self._rows else blocks.empty(self._catalog)


class SavedJournal(Journal):
    """A journal that moves its rows to a checkpoint, and saves the rest there every few seconds."""

    def __init__(self, plan: Plan, checkpoint: Checkpoint, job: dict[str, Any], resumed: Progress | None) -> None:
        super().__init__(plan)
        self._checkpoint, self._job = checkpoint, job
        if resumed:
            self.samples, self.carried, self._earlier = resumed.samples, resumed.carried, [resumed.totals]
        self._saved = self._written = self.samples
        self._lock, self._closed = threading.Lock(), threading.Event()
        self._torn = False
        """Whether an error left part of a batch in the totals."""
        self._error: Exception | None = None

    def add(self, results: Batch | Part) -> None:
        with interrupts.deferred(), self._lock:
            self._torn = True
            super().add(results)
            self._torn = False
            if self.samples - self._written >= blocks.length(self._catalog):
                self._write_rows()
        if self._error:
            raise self._error

    def all_rows(self) -> Iterator[SampleRows]:
        """Those on disk, then those in memory."""
        return chain(self._checkpoint.rows(), self.rows().blocks())

    @contextmanager
    def saving_regularly(self) -> Iterator[None]:
        """Save from a thread of its own, since the caller may wait long for data or for a sample."""
        thread = threading.Thread(target=self._keep_saving, name="calib-checkpoint", daemon=True)
        thread.start()
        try:
            yield
        finally:
            with interrupts.deferred():
                self._closed.set()
                thread.join()

    @contextmanager
    def saving_on_failure(self) -> Iterator[None]:
        """Save if the block raises anything, and add a note to it of how to go on."""
        try:
            with interrupts.unwinding():
                yield
        except BaseException as error:
            # On a full disk the last checkpoint stands, and the first error is the one to tell.
            with interrupts.deferred(), suppress(CalibError):
                if self._saved or not self._behind_earlier_run():
                    self._save()
            if self._saved:
                error.add_note(f"{self._saved:,} samples are saved in {self._checkpoint.folder}: go on with --resume")
            else:
                self._checkpoint.abandon()
            raise

    def _behind_earlier_run(self) -> bool:
        """Whether this looks like a run that lacked --resume by mistake, and was stopped at once."""
        with suppress(CalibError):
            job, count = self._checkpoint.peek()
            return job == self._job and count > self.samples
        return False

    def _keep_saving(self) -> None:
        wait = SHORTEST_WAIT
        while not self._closed.wait(wait):
            started = time.monotonic()
            try:
                self._save()
            except Exception as error:
                self._error = error
                return
            wait = min(max(WAIT_PER_COST * (time.monotonic() - started), SHORTEST_WAIT), LONGEST_WAIT)

    def _save(self) -> None:
        with self._lock:
            if self._torn or self.samples == self._saved:
                return
            self._write_rows()
            progress = Progress(self._job, self.samples, self.totals(), self.carried, self._checkpoint.rows_bytes)
        self._checkpoint.save(progress)
        self._saved = progress.samples

    def _write_rows(self) -> None:
        if self._rows:
            self._checkpoint.append(self.rows())
            self._rows, self._written = [], self.samples
