"""Run networks on the user's samples, and score them against the float model."""

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import islice
from typing import Any

import numpy as np

from calib.core.dataset import Dataset, Feed
from calib.core.errors import CalibError
from calib.exec.run.runtime import Runtime
from calib.exec.run.state import State
from calib.quant.measure import Error, arrays
from calib.quant.network import Network
from calib.quant.running import Session

Outputs = dict[str, Any]
Metric = Callable[[list[Outputs], list[Outputs]], float]
"""From the float model's outputs and the quantized one's, for each sample by name, to a score. Higher is better."""

MOST_SAMPLES = 2048
HELD_BACK = 4
"""One in this many samples is kept from the search, to confirm its result."""


@dataclass(frozen=True)
class Trial:
    """Samples, and the float model's outputs for them."""

    feeds: list[Feed]
    references: list[Outputs]
    state: State
    runtime: Runtime
    metric: Metric | None

    def part(self, positions: Sequence[int]) -> "Trial":
        """Some of the samples."""
        return replace(
            self, feeds=[self.feeds[i] for i in positions], references=[self.references[i] for i in positions]
        )

    def outputs(self, network: Network, taps: Sequence[str] = ()) -> Iterator[Outputs]:
        """For each sample, with the tensors of the main graph that `taps` names."""
        return Session(network, self.runtime, taps).run_all(self.feeds, self.state)

    def score(self, network: Network) -> float:
        """The user's metric, or else the SQNR of the worst output."""
        if self.metric is None:
            return self.sqnr(network)
        value = self.metric(self.references, list(self.outputs(network)))
        if np.ndim(value) or np.asarray(value).dtype.kind not in "biuf":
            raise CalibError(f"the metric must give one number, not {type(value).__name__}")
        return -math.inf if math.isnan(value) else float(value)

    def sqnr(self, network: Network) -> float:
        """Of the worst output. Where none is float, an output's share of wrong values stands for its noise."""
        errors = {name: Error() for name in self._judged}
        wrong = total = 0
        for reference, actual in zip(self.references, self.outputs(network), strict=True):
            for name in self._judged:
                for wanted, found in zip(arrays(reference[name]), arrays(actual[name]), strict=False):
                    if wanted.dtype.kind == "f":
                        errors[name].add(wanted, found)
                    else:
                        wrong += int(np.sum(wanted != found)) if wanted.shape == found.shape else wanted.size
                        total += wanted.size
        counted = -10 * math.log10(wrong / total) if wrong else math.inf
        return min([counted, *(error.sqnr for error in errors.values() if error.signal or error.noise == math.inf)])

    @cached_property
    def _judged(self) -> list[str]:
        """A carried state counts through what it does to later outputs."""
        first = self.references[0]
        own = [name for name in first if name not in self.state.carry] or list(first)
        return [name for name in own if any(each.dtype.kind == "f" for each in arrays(first[name]))] or own


def split(
    network: Network, dataset: Dataset, state: State, runtime: Runtime, metric: Metric | None, memory: int
) -> tuple[Trial, Trial]:
    """The samples to search with, and those to confirm on. With their outputs, they take about `memory` at most."""
    feeds: list[Feed] = []
    references: list[Outputs] = []

    def loaded() -> Iterator[Feed]:
        for sample in islice(dataset.samples, MOST_SAMPLES):
            feeds.append(sample.load())
            yield feeds[-1]

    size = 0
    for outputs in Session(network, runtime).run_all(loaded(), state):
        references.append(outputs)
        size += sum(each.nbytes for value in (*feeds[-1].values(), *outputs.values()) for each in arrays(value))
        if size > memory and len(feeds) >= HELD_BACK:
            break
    if len(feeds) < 2:
        raise CalibError(f"a search needs at least 2 samples, one to confirm its result; {dataset.info.name} has fewer")
    whole, count = Trial(feeds, references, state, runtime, metric), len(feeds)
    if not state.carry:
        held = set(range(count - 1, -1, -HELD_BACK))
        return whole.part([at for at in range(count) if at not in held]), whole.part(sorted(held))
    # The later part starts from the state that the float model had there.
    cut = count - max(count // HELD_BACK, 1)
    feeds[cut] = state.complete(feeds[cut], state.following(references[cut - 1]))
    return whole.part(range(cut)), whole.part(range(cut, count))
