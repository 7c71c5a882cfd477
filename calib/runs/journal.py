"""Gather a run's results in order, and keep them safe on disk while it lasts."""

import threading
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import replace
from itertools import chain, islice
from pathlib import Path
from typing import Any, NamedTuple

from calib.core import blocks, samples, totals
from calib.core.dataset import Feed
from calib.core.dump import Dump
from calib.core.errors import CalibError
from calib.core.samples import SampleRows
from calib.core.totals import Totals
from calib.exec.run.execution_plan import ExecutionPlan
from calib.exec.stats.accumulator import Accumulator
from calib.exec.stats.workers import Batch
from calib.io import interrupts
from calib.io.checkpoint import Checkpoint, Progress, identities

CHECKPOINT_SECONDS = 5.0


class Part(NamedTuple):
    """The results of consecutive samples that ran elsewhere."""

    totals: Totals
    rows: SampleRows
    carried: Feed


class Journal:
    """The results of the first `samples` of a run, in memory."""

    def __init__(self, plan: ExecutionPlan) -> None:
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
    """A journal that moves its rows to a checkpoint, and saves the rest there every few seconds.

    A run that starts again leaves the old checkpoint in place for as long as it only repeats that one's samples, so
    forgetting --resume loses nothing.
    """

    def __init__(
        self, plan: ExecutionPlan, checkpoint: Checkpoint, job: dict[str, Any], resumed: Progress | None
    ) -> None:
        super().__init__(plan)
        self._checkpoint, self._job = checkpoint, job
        if resumed:
            self.samples, self.carried = resumed.samples, resumed.carried
            # The accumulator goes on from the saved moments, so that they round as those of an unbroken run do.
            self._earlier = [replace(resumed.totals, moments=self.totals().moments)]
            self._accumulator = Accumulator(plan, resumed.totals.moments)
        self._saved = self._written = self.samples
        self._lock, self._closed = threading.Lock(), threading.Event()
        self._torn = False
        """Whether an error left part of a batch in the totals."""
        self._finished = False
        self._error: Exception | None = None
        self._old = None if resumed else _old_samples(checkpoint.out, job)
        """The samples of the old checkpoint that are yet to be repeated; None once this run has others."""

    def add(self, results: Batch | Part) -> None:
        with interrupts.deferred(), self._lock:
            self._torn = True
            super().add(results)
            self._torn = False
            if self.samples - self._written >= blocks.length(self._catalog):
                self._write_rows()
        interrupts.check()
        if self._error:
            raise self._error

    def finish(self, dump: Dump) -> None:
        """Write the output, with the rows on disk and then those in memory, and remove the checkpoint."""
        rows = chain(self._checkpoint.rows(), self.rows().blocks())
        with interrupts.only_at_checks():
            self._checkpoint.draft(dump, interrupts.checking(rows))
            with interrupts.deferred():
                self._checkpoint.finish()
                self._finished = True

    @contextmanager
    def saving_regularly(self) -> Iterator[None]:
        """Save from a thread of its own, since the caller may wait long for data or for a sample."""
        thread = threading.Thread(target=self._keep_saving, name="calib-checkpoint", daemon=True)
        try:
            with interrupts.deferred():
                thread.start()
            yield
        finally:
            with interrupts.deferred():
                self._closed.set()
                if thread.is_alive():
                    thread.join()
        self._old = None  # Closes its file, which is about to be removed.

    @contextmanager
    def saving_on_failure(self) -> Iterator[None]:
        """Save if the block raises anything, and add a note to it of how to go on."""
        try:
            with interrupts.unwinding():
                yield
        except BaseException as error:
            if self._finished:
                raise
            # On a full disk the last checkpoint stands, and the first error is the one to tell.
            with interrupts.deferred(), suppress(CalibError):
                self._save()
            if self._saved:
                error.add_note(f"{self._saved:,} samples are saved in {self._checkpoint.folder}: go on with --resume")
            else:
                self._checkpoint.abandon()
                if self._checkpoint.exists():
                    error.add_note(f"the earlier run's checkpoint, {self._checkpoint.folder}, is as it was")
            raise

    def _keep_saving(self) -> None:
        try:
            while not self._closed.wait(CHECKPOINT_SECONDS):
                self._save()
        except Exception as error:
            self._error = error

    def _save(self) -> None:
        with self._lock:
            if self._torn or self.samples == self._saved:
                return
            self._write_rows()
            if self._old:
                return
            progress = Progress(self._job, self.samples, self.totals(), self.carried, self._checkpoint.rows_bytes)
        self._checkpoint.save(progress)
        self._saved = progress.samples

    def _write_rows(self) -> None:
        if not self._rows:
            return
        rows = self.rows()
        self._checkpoint.append(rows)
        self._rows, self._written = [], self.samples
        if self._old and list(islice(self._old, len(rows))) != identities(rows):
            self._old = None


def _old_samples(out: Path, job: dict[str, Any]) -> Iterator[tuple[int, int]]:
    """Those of the checkpoint of `out`, if there is a sound one of the same job."""
    old = Checkpoint(out)
    with suppress(CalibError):
        if old.adopt().job == job:
            yield from old.finished()
