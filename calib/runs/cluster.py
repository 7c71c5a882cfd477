"""Run samples on a Dask cluster, and hand back their results in order.

Each task takes a stretch of consecutive samples that lasts a few seconds. So a lost worker costs little, slow workers
take fewer tasks, and what has come back is always the first so many samples, as a checkpoint needs.
"""

import pickle
import warnings
from collections import deque
from collections.abc import Generator, Iterable, Iterator
from concurrent.futures import CancelledError
from contextlib import contextmanager
from functools import partial
from typing import Any, NamedTuple

from calib.core import blocks
from calib.core.dataset import Feed, Sample, weight
from calib.core.errors import CalibError, needs_extra
from calib.exec.run.executor import Executor
from calib.exec.run.hashing import digest
from calib.runs.journal import Part
from calib.runs.tasks import Result, Work, record_stretch

TASK_SECONDS = 8.0
TASK_BYTES = 16 << 20
"""Of the samples that a task brings with it."""
TASK_BLOCKS = 4
"""Of the rows that it gives back."""
TASKS_PER_THREAD = 2
FIRST_SIZE, GROWTH = 4, 8
CONNECT_SECONDS = 10


class _TaskSamples(NamedTuple):
    samples: list[Sample]
    continues: bool
    """Whether it starts in the middle of a sequence, and so needs the state that the one before it leaves."""


def run(
    work: Work,
    executor: Executor,
    samples: Iterable[Sample],
    total: int | None,
    carried: Feed,
    scheduler: str | None,
    client: Any,
) -> Generator[Part, None, None]:
    """Give results in order, then raise the first error if there was one. Closing it cancels the tasks."""
    cutter = _Cutter(work, executor)
    pending: deque[tuple[Any, Sample]] = deque()  # Each task's future, and its last sample.
    slots = TASKS_PER_THREAD

    def collect(leaving: int) -> Iterator[Part]:
        nonlocal carried
        while pending and (len(pending) > leaving or pending[0][0].done()):
            result: Result = pending[0][0].result()
            last = pending.popleft()[1]
            # Reading one sample of each task shows a worker whose copy of the data is stale.
            if work.source and not result.error and digest(last.load()) != result.part.rows.digest[-1]:
                raise CalibError(f"on a Dask worker, {work.source.path} holds other data: {last.name} differs")
            if done := len(result.part.rows):
                carried = result.part.carried
                cutter.adapt(done, result.seconds, total and total // slots)
                yield result.part
            if result.error:
                raise result.error

    with _connected(scheduler, client) as client:
        try:
            for number, stretch in enumerate(cutter.stretches(samples)):
                # Asked each time, since workers come and go.
                slots = TASKS_PER_THREAD * max(1, sum(client.nthreads().values()))
                if stretch.continues:
                    yield from collect(0)
                state = carried if stretch.continues else {}
                pending.append((_submit(client, work, number, stretch.samples, state), stretch.samples[-1]))
                yield from collect(slots - 1)
            yield from collect(0)
        finally:
            while pending:
                pending.pop()[0].release()
    if cutter.reading_error:
        raise cutter.reading_error


class _Cutter:
    """Cuts samples into stretches, whose size follows the speed of the workers."""

    def __init__(self, work: Work, executor: Executor) -> None:
        self._by_position, self._state = work.source is not None, executor.state
        self._size, self._largest = FIRST_SIZE, TASK_BLOCKS * blocks.length(executor.plan.catalog)
        self.reading_error: Exception | None = None

    def adapt(self, done: int, seconds: float, share: int | None) -> None:
        """Learn from a task's time. `share` is the most samples that a task can take and leave work for the others."""
        size = min(int(TASK_SECONDS * done / seconds), GROWTH * done, self._largest)
        self._size = max(1, size if share is None else min(size, share))

    def stretches(self, samples: Iterable[Sample]) -> Iterator[_TaskSamples]:
        """A stretch ends where a sequence does, if that is soon."""
        stretch, held = None, 0
        try:
            for sample in samples:
                feed = {} if self._by_position else sample.load()
                starts = self._state.starts_sequence(feed)
                if stretch and (len(stretch.samples) >= self._size * (1 if starts else 16) or held >= TASK_BYTES):
                    yield stretch
                    stretch, held = None, 0
                stretch = stretch or _TaskSamples([], not starts)
                stretch.samples.append(sample if self._by_position else sample._replace(load=feed.copy))
                held += weight(feed)
        except Exception as error:  # The samples before it still count.
            self.reading_error = error
        if stretch:
            yield stretch


def _submit(client: Any, work: Work, number: int, samples: list[Sample], carried: Feed) -> Any:
    sent = [sample.position for sample in samples] if work.source else samples
    # Opaque to Dask, so that the scheduler needs no calib, and a worker that lacks it fails the task and not itself.
    task = pickle.dumps(partial(record_stretch, work, sent, carried))
    with warnings.catch_warnings():
        # Dask advises scattering, but scattered data is lost with its worker, and a task's own arguments are not.
        warnings.filterwarnings("ignore", "Sending large graph")
        return client.submit(lambda: pickle.loads(task)(), key=f"calib-{work.token}-{number}", priority=-number)


@contextmanager
def _connected(scheduler: str | None, client: Any) -> Iterator[Any]:
    with needs_extra("dask"):
        import distributed

    if client is not None and (scheduler is not None or not isinstance(client, distributed.Client)):
        raise CalibError("give either client=, a dask.distributed.Client, or scheduler=, the address of a scheduler")
    try:
        if scheduler is not None:
            # A client that was given a malformed address hangs when it is collected.
            distributed.comm.get_address_host(scheduler)
        connected = client or distributed.Client(scheduler, timeout=CONNECT_SECONDS, set_as_default=False)
    except (OSError, ValueError, TypeError) as error:
        raise CalibError(f"cannot reach a Dask scheduler at {scheduler!r}: {error}") from error
    try:
        yield connected
    except ImportError as error:
        raise CalibError(f"every Dask worker needs this version of calib installed: {error}") from error
    except distributed.KilledWorker as error:
        raise CalibError("several Dask workers died on the same samples: give them more memory") from error
    except (CancelledError, OSError, distributed.client.ClosedClientError) as error:
        raise CalibError(f"the Dask cluster was lost: {error}") from error
    finally:
        if connected is not client:
            connected.close()
