"""Run a float model and its quantized form on the same samples."""

import statistics
import time
from collections import defaultdict
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np

from calib.core.dataset import Dataset, Feed
from calib.core.errors import CalibError
from calib.core.wiring import Wiring
from calib.exec.run.executor import Executor, Settings
from calib.exec.run.parallelism import cpus
from calib.quant.attribution import Attribution, Calling, TensorError
from calib.quant.measure import Error, arrays

TIMED_SAMPLES = 8
TIMED_SECONDS = 0.25


class OutputError(NamedTuple):
    """How one output differs. One that is not float has only `top1`, the share of its values that are equal."""

    sqnr: float | None
    cosine: float | None
    top1: float | None


class Cost(NamedTuple):
    """What one model takes."""

    size: int
    """In bytes, with its external weights."""
    latency: float
    """The median seconds for a sample, in ONNX Runtime on all processors."""


@dataclass(frozen=True)
class Comparison:
    """What `calib.compare` measured."""

    samples: int
    random: bool
    """Whether the data was made up."""
    outputs: dict[str, OutputError]
    reference: Cost
    quantized: Cost
    tensors: list[TensorError]
    """Those that add the most error first."""

    def __repr__(self) -> str:
        kind = "random samples" if self.random else "samples"
        lines = [f"<Comparison over {self.samples:,} {kind}"]
        for name, error in self.outputs.items():
            figures = (f"{field} {value:.4g}" for field, value in error._asdict().items() if value is not None)
            lines.append(f" {name!r}: {', '.join(figures)}")
        for name, cost in (("float", self.reference), ("quantized", self.quantized)):
            lines.append(f" {name}: {cost.size / 1e6:.3g} MB, {cost.latency * 1e3:.3g} ms")
        lines.append(f" most error added by: {', '.join(repr(tensor.name) for tensor in self.tensors[:3])}>")
        return "\n".join(lines)


class Side:
    """One of the two models. Outputs come from a whole session, since taps keep integer kernels from being used."""

    def __init__(self, wiring: Wiring, settings: Settings) -> None:
        self.hook = Calling(lambda name, array: None)
        self.executor = Executor(wiring, replace(settings, minmax_only=True), [self.hook]).suited(1)
        self.analysis = self.executor.plan.analyses[0]
        self.model = self.analysis.index.model
        self.inputs = {spec.name: spec for spec in self.executor.plan.inputs(0)}
        self._session = replace(self.executor.plan.options.runtime, threads=cpus()).open(self.model, self.model.proto)
        self._timed: list[Feed] = []

    def run(self, index: int, whole: Feed) -> dict[str, Any]:
        """Give the outputs for a sample that has every input, and show its tensors to `hook`."""
        feed = {name: value for name, value in whole.items() if name in self.inputs}
        self.executor.run(index, feed, {})
        if len(self._timed) < TIMED_SAMPLES:
            self._timed.append(feed)
        try:
            return dict(zip(self.executor.plan.outputs(0), self._session.run(None, feed), strict=True))
        except Exception as error:  # ONNX Runtime's errors have no common base.
            raise CalibError(f"ONNX Runtime failed to run {self.model.path.name}: {error}") from error

    def cost(self) -> Cost:
        """Time the first few samples."""
        times: list[float] = []
        while sum(times) < TIMED_SECONDS and len(times) < 1000:
            for feed in self._timed:
                started = time.perf_counter()
                self._session.run(None, feed)
                times.append(time.perf_counter() - started)
        size = sum(file.stat().st_size for file in {file.resolve() for file in self.model.files})
        return Cost(size, statistics.median(times))


def compare(
    reference: Side, quantized: Side, dataset: Dataset, progress: Callable[[int, int | None], None] | None
) -> Comparison:
    """Measure over `dataset`. `reference` has the carried and fixed inputs; each model carries its own state."""
    _check_alike(reference, quantized)
    attribution = Attribution(reference.analysis, quantized.analysis, reference.executor.plan.options.memory)
    reference.hook.function, quantized.hook.function = attribution.remember, attribution.compare
    state, names = reference.executor.state, reference.executor.plan.outputs(0)
    errors: dict[str, Error] = defaultdict(Error)
    matches: dict[str, list[int]] = defaultdict(lambda: [0, 0])
    carried: list[Feed] = [{}, {}]
    count = 0
    for count, sample in enumerate(dataset.samples, 1):
        feed = sample.load()
        attribution.begin_sample()
        try:
            sides = zip((reference, quantized), carried, strict=True)
            results = [side.run(sample.position, state.complete(feed, own)) for side, own in sides]
        except CalibError as error:
            raise CalibError(f"sample {sample.position} ({sample.name}): {error}") from error
        carried = [state.following(outputs) for outputs in results]
        for name in names:
            for wanted, actual in zip(*(arrays(outputs[name]) for outputs in results), strict=False):
                if wanted.dtype.kind == "f":
                    errors[name].add(wanted, actual)
                else:
                    matches[name][0] += int(np.sum(wanted == actual)) if wanted.shape == actual.shape else 0
                    matches[name][1] += wanted.size
        if progress:
            progress(count, dataset.count)
    if not count:
        raise CalibError(f"there are no samples in {dataset.info.name}")
    found = {name: OutputError(error.sqnr, error.cosine, error.top1) for name, error in errors.items()}
    found |= {name: OutputError(None, None, same / size) for name, (same, size) in matches.items() if size}
    outputs = {name: found[name] for name in names if name in found}
    return Comparison(count, dataset.info.random, outputs, reference.cost(), quantized.cost(), attribution.ranking())


def _check_alike(reference: Side, quantized: Side) -> None:
    name, other = quantized.model.path.name, reference.model.path.name
    for spec in quantized.inputs.values():
        if spec.required and (spec.name not in reference.inputs or reference.inputs[spec.name].dtype != spec.dtype):
            raise CalibError(f"{name} takes the input {spec.name!r} as {spec.dtype}, and {other} does not")
    for output in reference.executor.plan.outputs(0):
        if output not in quantized.executor.plan.outputs(0):
            raise CalibError(f"{name} lacks the output {output!r} of {other}")
