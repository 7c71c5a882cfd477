"""`calib.Recorder`."""

import threading
import weakref
from collections.abc import Iterable, Sequence
from contextlib import ExitStack, nullcontext
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any, Self

import numpy as np
import xxhash

from calib.api import opening
from calib.api.opening import Libraries, ModelSource, Only, PathLike, Providers
from calib.core import samples
from calib.core.arguments import public
from calib.core.conform import describe
from calib.core.dataset import DatasetInfo, Feed
from calib.core.errors import CalibError
from calib.core.hook import Hook
from calib.core.samples import SampleRows
from calib.core.wiring import Wiring
from calib.exec.run.executor import Executor
from calib.exec.run.hashing import digest
from calib.exec.run.session import RecordingSession
from calib.exec.stats.accumulator import Accumulator, Finished, input_shapes
from calib.exec.stats.observers import Recording
from calib.io import package
from calib.io.reservoir import Reservoir
from calib.stats import Stats


class Recorder:
    """Record models while your own code runs them: pre-processing, decoding loop and all.

    `models` lists ONNX files or `onnx.ModelProto`s, or is one model or a ONE package.
    `keep` is how many of each model's inputs to keep for `save_inputs`. The other keywords are those of
    `calib.record`.
    """

    @public
    def __init__(
        self,
        models: Iterable[ModelSource] | ModelSource,
        *,
        minmax_only: bool = False,
        only: Only = None,
        hooks: Sequence[Hook] = (),
        providers: Providers = None,
        custom_ops: Libraries = (),
        memory: float | str | None = None,
        keep: int = 0,
    ) -> None:
        if keep < 0:
            raise CalibError(f"keep= takes a number of inputs, not {keep}")
        temporary_files = ExitStack()
        weakref.finalize(self, temporary_files.close)
        if isinstance(models, Iterable) and not isinstance(models, str):
            paths = [opening.model_path(model, temporary_files) for model in models]
        else:
            paths = list(package.read(opening.model_path(models, temporary_files)).models)
        if not paths:
            raise CalibError("a Recorder needs at least one model")
        settings = opening.settings(minmax_only, memory, providers, custom_ops, only=only)
        self._executor = Executor(Wiring(paths), settings, hooks).suited(1)
        self._sessions = [RecordingSession(self._executor.plan, model, self._record) for model in range(len(paths))]
        self._reservoirs: list[Reservoir] = []
        for model in range(len(paths) if keep else 0):
            if others := [spec for spec in self._executor.plan.inputs(model) if spec.kind != "tensor"]:
                raise CalibError(f"keep= saves tensors only, and {paths[model].name} takes {describe(others[0])}")
            scratch = temporary_files.enter_context(TemporaryDirectory(prefix="calib-"))
            self._reservoirs.append(Reservoir(keep, Path(scratch)))
        self._accumulator = Accumulator(self._executor.plan)
        self._blocks: list[SampleRows] = []
        self._idle: list[list[Recording]] = [[] for _ in paths]
        self._count, self._closed, self._lock = 0, False, threading.RLock()
        self._stats: Stats | None = None

    @public
    def session(self, model: int = 0) -> RecordingSession:
        """What to use in place of that model's InferenceSession. Each call of its `run` is a sample."""
        self._check_position(model)
        return self._sessions[model]

    @public
    def save_inputs(self, model: int, folder: PathLike, *, force: bool = False) -> Path:
        """Write the inputs that were kept of a model as a folder of .npz files, and give its path, to use as DATA.

        They are a uniform sample of all its distinct inputs so far, and the same runs give the same sample. Without
        `force`, the folder must be new, empty, or from an earlier call.
        """
        self._check_position(model)
        if not self._reservoirs:
            raise CalibError("no inputs were kept: make the Recorder with keep=32, or another number")
        with self._lock:
            if not self._reservoirs[model]:
                raise CalibError(f"model {model} has not run yet, so it has no inputs to save")
            self._reservoirs[model].save(Path(folder), force)
        return Path(folder)

    @property
    def stats(self) -> Stats:
        """The statistics of every run that has finished."""
        with self._lock:
            if not self._count:
                raise CalibError("nothing has been recorded yet: call `run` on one of the recorder's sessions")
            if self._stats is None:
                self._blocks = [rows := samples.concatenate(self._blocks)]
                dataset = DatasetInfo("Recorder", xxhash.xxh3_128_hexdigest(np.sort(rows.digest).tobytes()))
                dump = opening.dump(self._executor, self._accumulator.totals(), rows, dataset)
                self._stats = Stats(dump)
            return self._stats

    def __enter__(self) -> Self:
        self._closed = False
        return self

    def __exit__(self, *error: object) -> None:
        self._closed = True

    def _check_position(self, model: int) -> None:
        if not 0 <= model < len(self._sessions):
            raise CalibError(f"there is no model {model}: they are numbered from 0 to {len(self._sessions) - 1}")

    def _record(self, model: int, feed: Feed) -> list[Any]:
        if self._closed:
            raise CalibError("this session's `with` block has ended, so it records no more")
        executor = self._executor
        with self._lock:
            recording = self._idle[model].pop() if self._idle[model] else Recording(executor.plan)
        recording.begin_sample()
        # A run that fails takes its recording with it, so the statistics hold whole runs only.
        with self._lock if executor.hooks else nullcontext():
            with executor.observing(self._count, recording) as observer:
                outputs = executor.plan.run(model, feed, observer)
            name, hashed = executor.plan.catalog.models[model].name, digest(feed)
            # An input's name is spelt out where several models use it.
            names = executor.pipeline.feed_for(model, {spec.name: spec.name for spec in executor.pipeline.inputs})
            shapes = input_shapes({names[own]: value for own, value in feed.items()})
            with self._lock:
                if self._reservoirs:
                    self._reservoirs[model].offer(feed, hashed, self._count)
                finished = Finished(self._count, f"run {self._count} of {name}", 0, hashed, recording.sample, shapes)
                self._blocks.append(self._accumulator.add(recording, [finished]))
                self._idle[model].append(recording)
                self._count, self._stats = self._count + 1, None
        return outputs
