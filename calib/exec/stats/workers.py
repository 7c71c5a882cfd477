"""Run samples side by side on threads, and hand back their results in order.

Consecutive samples form a *batch*, which has a recording to itself. So the accumulator only ever holds whole samples,
and always the first so many, whatever fails and whenever the run is stopped.
"""

import threading
import time
from collections import deque
from collections.abc import Generator, Iterable, Iterator, Sequence
from concurrent.futures import CancelledError, Future, ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any

from calib.core.dataset import Feed, Sample, weight
from calib.core.errors import CalibError
from calib.exec.plan.schedule import Taps
from calib.exec.run.executor import Executor
from calib.exec.run.hashing import digest
from calib.exec.run.program import Program
from calib.exec.stats import probe
from calib.exec.stats.accumulator import Finished, input_shapes
from calib.exec.stats.observers import Recording

BATCH_SECONDS = 0.3
BATCH_BYTES = 8 << 20
"""Of its samples, which a batch holds until it ends."""
FEW_SAMPLES, MAX_BATCH = 4, 32


@dataclass
class Batch:
    """Consecutive samples that have run. Pass `recording` and `samples` to `Accumulator.add` before taking the next."""

    recording: Recording
    samples: list[Finished] = field(default_factory=list)
    carried: Feed = field(default_factory=dict)
    """The state for the sample that follows."""
    error: Exception | None = None
    """What stopped it short."""


def run(
    executor: Executor,
    samples: Iterable[Sample],
    workers: int,
    carried: Feed | None = None,
    count: int | None = None,
    *,
    probing: bool = False,
) -> Generator[Batch, None, None]:
    """Give batches in order, then raise the first error if there was one. Closing it stops the threads.

    `count` is how many samples there are, if that is known. With `probing`, the threads also work out the probe.
    """
    crew = _Crew(executor)
    if executor.hooks:
        # Hooks are called in order and on the caller's thread, so there is nothing to overlap.
        for sample in samples:
            batch = crew.run([sample], carried or {})
            yield from crew.deliver(batch)
            carried = batch.carried
        return
    pending: deque[Future[Batch]] = deque()
    previous: Future[Batch] | Feed = carried or {}
    pool = ThreadPoolExecutor(workers, "calib")
    try:
        # At the start, threads would otherwise wait for one another to open sessions.
        probed = pool.submit(probe.summarize, executor.plan) if probing else None
        for group in crew.groups(samples, workers, count):
            previous = pool.submit(crew.run, group, previous)
            pending.append(previous)
            while pending and (len(pending) > workers + workers // 2 or pending[0].done()):
                yield from crew.deliver(pending.popleft().result())
        while pending:
            yield from crew.deliver(pending.popleft().result())
        if crew.reading_error:
            raise crew.reading_error
        if probed:
            probed.result()
    finally:
        crew.stopped.set()
        pool.shutdown(cancel_futures=True)


class _Stoppable(Recording):
    def __init__(self, executor: Executor, stopped: threading.Event) -> None:
        super().__init__(executor.plan)
        self._stopped = stopped

    def observe(self, taps: Taps, values: Sequence[Any]) -> None:
        if self._stopped.is_set():
            raise CancelledError
        super().observe(taps, values)


class _Crew:
    """What the threads share."""

    def __init__(self, executor: Executor) -> None:
        self.executor, self.stopped = executor, threading.Event()
        self.reading_error: Exception | None = None
        self._size = 1
        self._idle: list[Recording] = []
        self._free_bytes, self._running, self._memory = executor.plan.options.memory, 0, threading.Condition()

    def groups(self, samples: Iterable[Sample], workers: int, count: int | None) -> Iterator[list[Sample]]:
        """Draw samples in groups. With carried state a group ends where a sequence does, if that is soon.

        Committing a batch has a fixed cost, but threads idle during the last. So a group is a small share of what is
        left, or of what has gone by if the end is not known.
        """
        state = self.executor.state
        group: list[Sample] = []
        try:
            for drawn, sample in enumerate(samples):
                size = min(self._size, 1 + (drawn // 8 if count is None else (count - drawn) // 2) // workers)
                if state.carry:
                    feed = sample.load()
                    if len(group) >= size * (1 if state.starts_sequence(feed) else 16):
                        yield group
                        group = []
                    group.append(sample._replace(load=feed.copy))
                else:
                    group.append(sample)
                    if len(group) >= size:
                        yield group
                        group = []
        except Exception as error:  # The samples before it still count.
            self.reading_error = error
        if group:
            yield group

    def run(self, group: list[Sample], previous: Future[Batch] | Feed) -> Batch:
        """Run a group until a sample fails."""
        try:
            batch = Batch(self._idle.pop())
        except IndexError:
            batch = Batch(_Stoppable(self.executor, self.stopped))
        done: list[Sample] = []
        started = time.perf_counter()
        for sample in group:
            try:
                feed = sample.load()
            except Exception as error:
                batch.error = error
                return batch
            if not done and not self.executor.state.starts_sequence(feed):
                batch.carried = previous.result().carried if isinstance(previous, Future) else previous
            try:
                self._run_sample(batch, sample, feed)
            except CalibError as error:
                # The recording holds part of this sample, so the ones before it run again into a clean one.
                batch = self.run(done, previous) if done else batch
                batch.error = CalibError(f"sample {sample.position} ({sample.name}): {error}")
                batch.error.__cause__ = error
                return batch
            done.append(sample._replace(load=feed.copy))
        each = (time.perf_counter() - started) / len(group)
        # Committing costs in step with the histograms' size, so the samples' moments may take as much room as those.
        recording = batch.recording
        by_moments = max(FEW_SAMPLES, recording.tally.histogram_bytes // max(recording.sample.moments.nbytes, 1))
        limits = [int(BATCH_SECONDS / each), BATCH_BYTES // max(weight(feed), 1), 4 * len(group), MAX_BATCH]
        self._size = max(1, min(*limits, by_moments if recording.sample.moments.size else MAX_BATCH))
        return batch

    def deliver(self, batch: Batch) -> Iterator[Batch]:
        """Hand a batch to the caller, and reuse its recording."""
        if batch.samples:
            yield batch
        if batch.error:
            raise batch.error
        self._idle.append(batch.recording)

    def _run_sample(self, batch: Batch, sample: Sample, feed: Feed) -> None:
        executor, recording = self.executor, batch.recording
        recording.begin_sample()
        whole = executor.state.complete(feed, batch.carried)
        with self._within_budget(*executor.plan.bind(0, executor.pipeline.feed_for(0, whole))):
            outputs = executor.run(sample.position, whole, {}, recording)
        batch.carried = executor.state.following(outputs)
        shapes = input_shapes(whole)
        finished = Finished(sample.position, sample.name, sample.padding, digest(feed), recording.sample, shapes)
        batch.samples.append(finished)

    @contextmanager
    def _within_budget(self, program: Program, values: dict[str, Any]) -> Iterator[None]:
        """Wait until the sample's activations fit beside those of the others. One sample may always run."""
        need = program.scheduler.schedule(values).footprint
        with self._memory:
            self._memory.wait_for(lambda: need <= self._free_bytes or not self._running)
            self._free_bytes -= need
            self._running += 1
        try:
            yield
        finally:
            with self._memory:
                self._free_bytes += need
                self._running -= 1
                self._memory.notify_all()
