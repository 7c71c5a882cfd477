"""What the workers of a cluster do: record a stretch of consecutive samples."""

import os
import secrets
import threading
import time
from collections.abc import Iterator, Mapping, Sequence
from contextlib import closing
from dataclasses import dataclass, field, replace
from functools import lru_cache
from pathlib import Path
from typing import Any, NamedTuple

from calib.api import opening
from calib.api.data import open_dataset
from calib.core import joining
from calib.core.catalog import ModelInfo
from calib.core.dataset import Dataset, DatasetInfo, Feed, Sample
from calib.core.errors import CalibError
from calib.exec.run.executor import Executor, Settings
from calib.exec.stats import workers as threads
from calib.runs.journal import Journal, Part

_PATH_OPTIONS = ("tokenizer", "preprocessor", "classes")


class SharedData(NamedTuple):
    """Data that each worker reads for itself."""

    path: Path
    options: dict[str, Any]
    info: DatasetInfo


@dataclass(frozen=True)
class Work:
    """What all the tasks of one run share. Paths are absolute, since workers have their own working folders."""

    token: str
    """Alone tells one run from another."""
    model: Path = field(compare=False)
    models: list[ModelInfo] = field(compare=False)
    layout: str = field(compare=False)
    settings: Settings = field(compare=False)
    source: SharedData | None = field(compare=False)
    """None if the tasks bring their samples with them."""
    count: int | None = field(compare=False)
    workers: int = field(compare=False)


class Result(NamedTuple):
    """What a task gives back."""

    part: Part
    """Of the samples before the error, if there is one."""
    error: CalibError | None
    seconds: float


def prepare(
    model: opening.PathLike,
    settings: Settings,
    executor: Executor,
    data: Any,
    options: Mapping[str, Any],
    dataset: Dataset,
    workers: int,
) -> Work:
    """Describe a run so that another process can take part in it."""
    source = None
    # With carried state, the samples have to be read here to find where sequences start.
    if isinstance(data, str | os.PathLike) and os.path.exists(data) and not settings.carry:
        absolute = {
            name: Path(value).absolute()
            for name, value in options.items()
            if name in _PATH_OPTIONS and isinstance(value, str | os.PathLike)
        }
        source = SharedData(Path(data).absolute(), {**options, **absolute}, dataset.info)
    libraries = [library.absolute() for library in settings.custom_ops]
    settings = replace(settings, custom_ops=libraries, fixed=executor.state.fixed)
    token, path, catalog = secrets.token_hex(8), Path(model).absolute(), executor.plan.catalog
    return Work(token, path, catalog.models, joining.layout(catalog), settings, source, dataset.count, workers)


def record_stretch(work: Work, samples: Sequence[Sample] | Sequence[int], carried: Feed) -> Result:
    """Run samples, or those at some ascending positions of `work.source`. Running it again gives the same."""
    try:
        with _opening:
            opened = _open(work)
    except CalibError as error:
        raise CalibError(
            f"on a Dask worker, which needs the same calib, and the files at the same paths: {error}"
        ) from error
    journal, failure, started = Journal(opened.executor.plan), None, time.perf_counter()
    drawn: Any = opened.read(work.source, samples) if work.source else samples  # type: ignore[arg-type]
    try:
        with closing(threads.run(opened.executor, drawn, work.workers, carried, len(samples))) as batches:
            for batch in batches:
                journal.add(batch)
    except CalibError as error:
        failure = error
    seconds = time.perf_counter() - started
    return Result(Part(journal.totals(), journal.rows(), journal.carried), failure, seconds)


class _Opened:
    """A run's model and data, which a worker keeps open from one task to the next."""

    def __init__(self, work: Work) -> None:
        self.executor = opening.executor(work.model, work.settings).suited(work.count)
        if self.executor.plan.catalog.models != work.models:
            raise CalibError(f"{work.model} is another model there")
        if joining.layout(self.executor.plan.catalog) != work.layout:
            raise CalibError("another version of calib is installed there")
        self._count = work.count
        self._cursors: list[tuple[int, Iterator[Sample]]] = []
        """Idle readers, each with the last position that it gave. Starting a new one may mean a long skip."""
        if work.source:
            self._cursors.append((-1, self._start(work.source)))

    def read(self, source: SharedData, positions: Sequence[int]) -> Iterator[Sample]:
        """The samples at ascending positions."""
        with _opening:
            cursor = max((c for c in self._cursors if c[0] < positions[0]), key=lambda c: c[0], default=None)
            if cursor:
                self._cursors.remove(cursor)
        samples = cursor[1] if cursor else self._start(source)
        for position in positions:
            sample = next((sample for sample in samples if sample.position == position), None)
            if sample is None:
                raise CalibError(f"on a Dask worker, {source.path} has no sample {position}")
            yield sample
        with _opening:
            self._cursors.append((positions[-1], samples))

    def _start(self, source: SharedData) -> Iterator[Sample]:
        dataset = open_dataset(source.path, self.executor.inputs, **source.options)
        if (dataset.info.identity, dataset.count) != (source.info.identity, self._count):
            raise CalibError(f"{source.path} holds other data there")
        return iter(dataset.samples)


_open = lru_cache(maxsize=2)(_Opened)
_opening = threading.Lock()
