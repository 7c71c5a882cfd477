"""The one measure of a quantized model's outputs, for `compare`, the search and the quantizer's summary."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import asdict
from fnmatch import fnmatchcase
from typing import Any, NamedTuple

import numpy as np

from calib.comparison.accuracy import Accuracy
from calib.comparison.alignment import as_array, without_filler
from calib.comparison.kinds import OutputForm, classify
from calib.comparison.meters import OutputError, OutputMeter
from calib.comparison.traits import output_traits
from calib.comparison.wording import scorecard_lines
from calib.core.errors import CalibError
from calib.core.labels import Classes
from calib.core.metrics import decibels
from calib.exec.graph.nodes import Index

WORST_KEPT = 10
_ANSWERING = ("probabilities", "logits", "integers", "scores")
"""The kinds of output that labels are checked against, the likeliest first."""
_MAYBE_ANSWERING = ("embedding", "values", "language-model logits")
"""These too, where the user asks for accuracy or the data has as many classes: 128 classes look like an embedding."""


class SampleError(NamedTuple):
    """One sample's SQNR, on its worst judged output."""

    name: str
    sqnr: float
    output: str


class Judge:
    """Knows what a float model's outputs are, and hands out a scorecard for each candidate.

    Args:
        carry: The outputs that feed the next sample. They count only through later outputs.
        outputs: Names or patterns of the outputs to judge. By default, all but caches and state.
    """

    def __init__(self, index: Index, carry: Mapping[str, str] | None = None, outputs: Sequence[str] = ()) -> None:
        everything = output_traits(index)
        chosen = set()
        for pattern in [outputs] if isinstance(outputs, str) else outputs:
            matching = {pattern} & everything.keys() or {name for name in everything if fnmatchcase(name, pattern)}
            if not matching:
                listed = ", ".join(map(repr, list(everything)[:10])) + ", ..." * (len(everything) > 10)
                raise CalibError(f"--output {pattern!r} matches no output; the model's are {listed}")
            chosen |= matching
        self.traits = {name: traits for name, traits in everything.items() if name in chosen or not chosen}
        self.selected = bool(chosen)
        self.caches = {name for name, traits in self.traits.items() if traits.cache or name in (carry or {})}
        self.needed = [name for name in self.traits if chosen or name not in self.caches] or list(self.traits)
        """The outputs that a score rests on. A caller that wants only the score may pass just these."""

    def scorecard(self, classes: Classes | None = None, needs_labels: bool = True) -> "Scorecard":
        """An empty one.

        Args:
            classes: The dataset's, which turn labels into numbers of classes.
            needs_labels: If False, labels that do not suit the model are no error, and `notes` says why.
        """
        return Scorecard(self, classes or Classes(), needs_labels)


class Scorecard:
    """A quantized model's errors, summed over samples in constant memory."""

    def __init__(self, judge: Judge, classes: Classes, needs_labels: bool) -> None:
        self._judge, self._classes, self._needs_labels = judge, classes, needs_labels
        self._unusable_labels = ""
        self._meters: dict[str, OutputMeter] = {}
        self._forms: dict[str, OutputForm] = {}
        self._worst: dict[str, list[SampleError]] = {}
        self._accuracy: Accuracy | None = None
        self.samples = 0

    def add(
        self,
        wanted: Mapping[str, Any],
        actual: Mapping[str, Any],
        *,
        feed: Mapping[str, Any] | None = None,
        name: str = "",
        truth: Any = None,
        padding: int = 0,
    ) -> float:
        """Count one sample, from each model's outputs by name, and give its own SQNR.

        Args:
            feed: The sample's inputs, which show its padding and a language model's tokens.
            truth: The right class, or a label for each real row of the batch.
            padding: How many rows at the end of the batch only fill it.
        """
        if padding and feed:
            wanted, actual, feed = (without_filler(each, feed, padding) for each in (wanted, actual, feed))
        name = name or f"sample {self.samples}"
        own: dict[str, float] = {}
        for output, traits in self._judge.traits.items():
            ours, theirs = as_array(wanted.get(output)), as_array(actual.get(output))
            if ours is None or output not in actual:
                continue
            if output not in self._meters:
                cache = output in self._judge.caches and (traits.cache or output not in self._judge.needed)
                cache &= ours.dtype.kind == "f"
                self._forms[output] = OutputForm("cache") if cache else classify(traits, ours)
                self._meters[output] = OutputMeter(traits, self._forms[output])
            sqnr = self._meters[output].add(ours, ours.reshape(-1)[:0] if theirs is None else theirs, feed or {})
            own[output] = sqnr
            if sqnr < math.inf and output in self._judge.needed:
                kept = [*self._worst.get(output, ()), SampleError(name, sqnr, output)]
                self._worst[output] = sorted(kept, key=lambda sample: sample.sqnr)[:WORST_KEPT]
        if truth is not None and not self._unusable_labels:
            try:
                self._accuracy = self._accuracy or Accuracy(self._answering_output(wanted))
                output = self._accuracy.output
                self._accuracy.add(wanted[output], actual[output], truth, self._forms[output], self._classes)
            except CalibError as error:
                if self._needs_labels:
                    raise
                self._accuracy, self._unusable_labels = None, f"Accuracy was not measured: {error}."
        self.samples += 1
        return min((own[output] for output in self._judged() if output in own), default=math.inf)

    @property
    def notes(self) -> list[str]:
        """How the labels were read, or why they were of no use."""
        return [note for note in (self._unusable_labels, self._accuracy and self._accuracy.explanation) if note]

    @property
    def outputs(self) -> dict[str, OutputError]:
        """By name, in the model's order."""
        judged, meters = self._judged(), self._meters
        return {name: meters[name].result(name in judged) for name in self._judge.traits if name in meters}

    @property
    def sqnr(self) -> float:
        """In dB, of the worst judged output. If those are integers, the share that differs stands for the noise."""
        errors = [self._meters[name].result(True) for name in self._judged()]
        figures = (decibels(1, 1 - (e.top1 or 0)) if e.sqnr is None else e.sqnr for e in errors)
        return min(figures, default=math.inf)

    @property
    def noise(self) -> float:
        """As a share of the signal: 10 ** (-sqnr / 10)."""
        return float(10 ** min(-self.sqnr / 10, 300))

    @property
    def broken(self) -> str:
        """A sentence that says why the model is plainly broken, or "" if it is not."""
        faults = [(name, self._meters[name].fault()) for name in self._judged()]
        faults += [(name, self._meters[name].length_fault()) for name in self._judge.needed if name in self._meters]
        return next((f"The output {name!r} {fault}." for name, fault in faults if fault), "")

    @property
    def accuracy(self) -> Accuracy | None:
        """None without labels."""
        return self._accuracy if self._accuracy and self._accuracy.count else None

    @property
    def worst(self) -> list[SampleError]:
        """The samples with the lowest SQNR, the worst first."""
        found: dict[str, SampleError] = {}
        samples = (sample for name in self._judged() for sample in self._worst.get(name, ()))
        for sample in sorted(samples, key=lambda sample: sample.sqnr):
            found.setdefault(sample.name, sample)
        return list(found.values())[:WORST_KEPT]

    def as_json(self) -> dict[str, Any]:
        """Everything, as strict JSON values."""
        return strict_json(
            {
                "samples": self.samples,
                "sqnr": self.sqnr,
                "broken": self.broken,
                "accuracy": self.accuracy and self.accuracy.as_json(),
                "outputs": {name: asdict(error) for name, error in self.outputs.items()},
                "worst": [sample._asdict() for sample in self.worst],
            }
        )

    def lines(self) -> list[str]:
        """For a terminal: the accuracy, a line for each output, and one for all caches."""
        return scorecard_lines(self.outputs, self.accuracy)

    def _judged(self) -> list[str]:
        """Numbers in a steady shape are the best evidence. Without them, integers or varying lists serve."""
        names = [name for name in self._judge.needed if name in self._meters]
        numbers = [name for name in names if self._meters[name].kind != "integers"]
        steady = [name for name in numbers if not self._meters[name].variable]
        return (numbers if self._judge.selected else steady) or numbers or names

    def _answering_output(self, wanted: Mapping[str, Any]) -> str:
        """The output that labels are checked against."""
        ranks, asked = _ANSWERING + _MAYBE_ANSWERING, self._needs_labels or self._judge.selected
        known_classes = (len(self._classes.folders) or len(set(self._classes.indices.values())),)

        def answers(name: str) -> bool:
            kind = self._forms[name].kind
            return kind in _ANSWERING or (kind in ranks and (asked or np.shape(wanted[name])[1:] == known_classes))

        names = [name for name in self._judge.needed if name in self._forms and answers(name)]
        if not names:
            kinds = ", ".join(f"{name!r} holds {form.kind}" for name, form in list(self._forms.items())[:3])
            raise CalibError(f"labels need an output that picks a class, but {kinds}")
        return min(names, key=lambda name: ranks.index(self._forms[name].kind))


def strict_json(fields: dict[str, Any]) -> dict[str, Any]:
    """JSON has no infinity, and null would make a perfect output look like a broken one. So it becomes 1e308."""

    def strict(value: Any) -> Any:
        if isinstance(value, dict):
            return strict_json(value)
        if isinstance(value, list):
            return [strict(item) for item in value]
        if isinstance(value, float) and not math.isfinite(value):
            return None if math.isnan(value) else math.copysign(1e308, value)
        return value

    return {name: strict(value) for name, value in fields.items()}
