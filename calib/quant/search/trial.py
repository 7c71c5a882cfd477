"""Run a candidate on samples, and score it against the user's float model."""

import inspect
import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np

from calib.comparison.running import open_whole
from calib.comparison.scorecard import Judge, Scorecard
from calib.core.dataset import weight
from calib.core.errors import CalibError
from calib.core.labels import Classes
from calib.exec.graph.nodes import Index
from calib.exec.run.runtime import Runtime
from calib.exec.run.state import Outputs, State
from calib.exec.run.whole import WholeModel
from calib.quant.emit import qdq
from calib.quant.graph import proto
from calib.quant.plan import QuantPlan
from calib.quant.search.samples import KeptSample

Metric = Callable[..., Any]
"""From the float model's outputs and a candidate's, each a list of {name: array} by sample, to a score.

Higher is better. If it has parameters called `labels` or `names`, they get a list with an item for each sample.
"""


class Score(NamedTuple):
    """How good a candidate is."""

    value: float
    """The user's metric, or else the SQNR of the worst output in dB."""
    card: Scorecard


@dataclass(frozen=True)
class Bench:
    """What every trial of one model shares."""

    index: Index
    """The user's own file."""
    state: State
    runtime: Runtime
    judge: Judge
    classes: Classes
    metric: Metric | None
    memory: int
    opened: WholeModel | None = None
    """The float model's session, if it is kept open."""


class Trial:
    """Some samples, and the float model's outputs for as many of them as fit into a share of the memory."""

    def __init__(self, bench: Bench, samples: Sequence[KeptSample]) -> None:
        self.bench, self._samples = bench, samples
        self._kept = None if bench.metric else bench.judge.needed

    def __len__(self) -> int:
        return len(self._references)

    def score(self, plan: QuantPlan, progress: Callable[[int, int], None] | None = None) -> Score:
        """Write a plan's model in memory, and run it."""
        bench, references = self.bench, self._references
        graph = qdq.emit(plan)
        card, results = bench.judge.scorecard(bench.classes, needs_labels=False), []
        outputs = self._run(proto.open_model(graph, bench.runtime), set(graph.main.inputs))
        for wanted, (sample, feed), actual in zip(references, self._samples, outputs, strict=False):
            card.add(wanted, actual, feed=feed, name=sample.name, truth=sample.labels, padding=sample.padding)
            if bench.metric:
                results.append(actual)
            if progress:
                progress(card.samples, len(references))
        return Score(self._metric(bench.metric, results) if bench.metric else card.sqnr, card)

    def _run(self, model: WholeModel, inputs: set[str]) -> Iterator[Outputs]:
        state = self.bench.state
        names = self._kept and list(dict.fromkeys([*self._kept, *state.carry]))
        results = state.run_all(
            lambda feed: model.run({name: value for name, value in feed.items() if name in inputs}, names),
            (each.feed for each in self._samples),
        )
        return ({name: outputs[name] for name in self._kept or outputs} for outputs in results)

    @cached_property
    def _references(self) -> list[Outputs]:
        bench, model = self.bench, self.bench.index.model
        session = bench.opened or open_whole(bench.index, bench.runtime)
        references, size = [], 0
        for outputs in self._run(session, {each.name for each in model.proto.graph.input}):
            references.append(outputs)
            size += weight(outputs) * (2 if bench.metric else 1)
            if size > bench.memory // 8:
                break
        return references

    def _metric(self, metric: Metric, results: list[Outputs]) -> float:
        samples = [each.sample for each in self._samples[: len(results)]]
        offered = {"labels": [_label(sample.labels) for sample in samples], "names": [each.name for each in samples]}
        taken = inspect.signature(metric).parameters
        value = metric(
            self._references, results, **{key: each for key, each in offered.items() if key in list(taken)[2:]}
        )
        if np.ndim(value) or np.asarray(value).dtype.kind not in "biuf":
            raise CalibError(f"the metric must give one number, not {type(value).__name__}")
        return -math.inf if math.isnan(value) else float(value)


def _label(labels: tuple[Any, ...] | None) -> Any:
    """A sample's label, or a tuple of them if it is a batch."""
    return labels[0] if labels and len(labels) == 1 else labels
