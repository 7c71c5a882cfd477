"""Run a float model and its quantized form on the same samples."""

import time
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from itertools import chain, zip_longest
from pathlib import Path
from typing import Any

from calib.comparison import generation, latency
from calib.comparison.blame import MOST_SAMPLES
from calib.comparison.interface import Interface
from calib.comparison.result import Cost
from calib.comparison.scorecard import Judge, Scorecard
from calib.core.dataset import Dataset, Feed
from calib.core.errors import CalibError
from calib.exec.graph.nodes import Index
from calib.exec.run.providers import CPU, QNN
from calib.exec.run.runtime import Runtime
from calib.exec.run.state import State
from calib.exec.run.whole import WholeModel

_TIMING_SHARE = 0.04
"""Repeating samples for a steadier time may take this share of the time that all of them took."""


def open_whole(index: Index, runtime: Runtime) -> WholeModel:
    """A model that was read from a file, in one session."""
    return WholeModel(index.model.proto, runtime, folder=index.model.folder, name=str(index.model.path))


class ModelPair:
    """Both models, each in a session with ONNX Runtime's default options, as their users will run them.

    `opened` is the float model's session, if the caller has one from `open_whole`.
    """

    def __init__(
        self,
        reference: Index,
        quantized: Index,
        judge: Judge,
        state: State,
        runtime: Runtime,
        opened: WholeModel | None = None,
    ) -> None:
        self._indexes, self._judge, self._state = (reference, quantized), judge, state
        self._interface = Interface(reference, quantized)
        self._names = list(dict.fromkeys([*judge.traits, *state.carry]))
        for name in self._names:
            if name not in quantized.main.outputs:
                raise CalibError(
                    f"{quantized.model.path.name} lacks the output {name!r} of {reference.model.path.name}"
                )
        # An NPU would run the float model in float16, if at all.
        on_npu = QNN in runtime.provider_names
        for_float = replace(runtime, providers=Runtime().providers) if on_npu else runtime
        self._on_cpu = runtime.provider_names == [CPU]
        self._models = [opened or open_whole(reference, for_float), open_whole(quantized, runtime)]
        self._stopwatch = latency.Stopwatch(self._on_cpu)
        self._seconds = 0.0
        self._spread: dict[int, Feed] = {}
        self._worst: list[tuple[float, int, Feed]] = []

    @property
    def feeds(self) -> list[Feed]:
        """A few samples with every input of the float model: by turns the worst, and ones from all over the data."""
        worst = [(position, feed) for _, position, feed in self._worst]
        turns = chain.from_iterable(zip_longest(worst, self._spread.items()))
        return list(dict(filter(None, turns)).values())[:MOST_SAMPLES]

    def run(self, dataset: Dataset, scorecard: Scorecard, progress: Callable[[int, int | None], None] | None) -> None:
        """Score every sample. Each model carries its own state."""
        started = time.perf_counter()
        carried: list[Feed] = [{}, {}]
        stride = max((dataset.count or 0) // MOST_SAMPLES, 1)
        for count, sample in enumerate(dataset.samples):
            feed = sample.load()
            try:
                ours, theirs = (self._state.complete(feed, own) for own in carried)
                wanted, actual = self._stopwatch.run(ours, self._calls(ours, theirs, self._names))
                actual = self._interface.decoded(actual)
                carried = [self._state.following(outputs) for outputs in (wanted, actual)]
                sqnr = scorecard.add(
                    wanted, actual, feed=ours, name=sample.name, truth=sample.labels, padding=sample.padding
                )
            except CalibError as error:
                raise CalibError(f"sample {sample.position} ({sample.name}): {error}") from error
            del wanted, actual  # A language model's logits are large.
            if count % stride == 0 and len(self._spread) < MOST_SAMPLES:
                self._spread[count] = ours
            self._worst = sorted([*self._worst, (sqnr, count, ours)])[: MOST_SAMPLES // 2]
            if progress:
                progress(count + 1, dataset.count)
        self._seconds = time.perf_counter() - started

    def costs(self) -> tuple[Cost, Cost]:
        """Each model's size and times, after `run`."""
        seconds = max(_TIMING_SHARE * self._seconds, 0.02)
        reference, quantized = (
            Cost(index.model.path.name, sum(file.stat().st_size for file in _files(index)), best)
            for index, best in zip(self._indexes, self._stopwatch.result(seconds), strict=True)
        )
        feed, tokens = self._spread[0], next(iter(self._judge.traits.values())).tokens
        if tokens not in feed or not generation.cache_inputs(feed, dict.fromkeys(self._models[0].outputs)):
            return reference, quantized
        try:
            prefill, per_token = self._generation_times(feed, tokens, seconds)
        except CalibError:  # A model whose shapes were fixed takes no second step.
            return reference, quantized
        prompt = feed[tokens].shape[-1]
        return (
            reference._replace(prefill=prefill[0], prompt=prompt, per_token=per_token[0]),
            quantized._replace(prefill=prefill[1], prompt=prompt, per_token=per_token[1]),
        )

    def _generation_times(self, feed: Feed, tokens: str, seconds: float) -> tuple[list[float], tuple[float, float]]:
        # The time of a step does not depend on the cache's values, so the quantized model's serve both.
        outputs = self._interface.decoded(self._models[1].run(self._interface.feed(feed)))
        step = generation.next_step(feed, outputs, tokens)
        return self._stopwatch.best(feed), latency.race([self._calls(step, step, None)], seconds, self._on_cpu)

    def _calls(self, ours: Feed, theirs: Feed, names: list[str] | None) -> tuple[Callable[[], Any], Callable[[], Any]]:
        reference, quantized = self._models
        return partial(reference.run, ours, names), partial(quantized.run, self._interface.feed(theirs), names)


def _files(index: Index) -> set[Path]:
    return {file.resolve() for file in index.model.files}
