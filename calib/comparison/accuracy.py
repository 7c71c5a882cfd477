"""Count both models' right answers, where samples have labels."""

from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from calib.comparison.alignment import as_array
from calib.comparison.kinds import OutputForm
from calib.core.errors import CalibError
from calib.core.labels import Classes
from calib.core.metrics import paired_interval


@dataclass
class Accuracy:
    """Top-1 accuracy on labelled samples. Figures are in percent, and differences in points."""

    output: str
    """The output that gives the answers."""
    count: int = 0
    right: int = 0
    """How many answers of the float model are right."""
    lost: int = 0
    """Right in the float model, and wrong in the quantized one."""
    gained: int = 0
    explanation: str = ""
    """How class folders were matched to classes."""

    @property
    def reference(self) -> float:
        """The float model's."""
        return 100 * self.right / self.count

    @property
    def quantized(self) -> float:
        """The quantized model's."""
        return 100 * (self.right - self.lost + self.gained) / self.count

    @property
    def drop(self) -> float:
        """What quantization cost. It is negative where it gained."""
        return 100 * (self.lost - self.gained) / self.count

    @property
    def interval(self) -> tuple[float, float]:
        """Where the drop on all such data lies, with 95% confidence."""
        low, high = paired_interval(self.lost, self.gained, self.count)
        return 100 * low, 100 * high

    def add(self, wanted: Any, actual: Any, truth: Any, form: OutputForm, classes: Classes) -> None:
        """Count a sample's answers. `truth` is a label, or one for each of its first rows.

        Where a row has an answer for each token or pixel, its label is an array of that shape, and negative for those
        that do not count.
        """
        labels = list(truth) if isinstance(truth, tuple | list) or np.ndim(truth) else [truth]
        (ours, count), (theirs, _) = (_answers(output, form, len(labels)) for output in (wanted, actual))
        if min(len(ours), len(theirs)) < len(labels):
            raise CalibError(f"a sample has {len(labels)} labels, but the output {self.output!r} has {len(ours)} rows")
        if count and not self.count:
            self.explanation = classes.explain(count) or ""
        for before, after, label in zip(ours, theirs, labels, strict=False):
            if before.size > 1:
                if (
                    np.size(label) != before.size
                    or before.shape != after.shape
                    or np.asarray(label).dtype.kind not in "iu"
                ):
                    answers = f"{before.size:,} answers for a row"
                    raise CalibError(f"the output {self.output!r} has {answers}, and the labels do not")
                right = np.reshape(label, -1)
                before, after, right = before[right >= 0], after[right >= 0], right[right >= 0]
            else:
                right = _spelled_as(before, label, count, classes)
            self.count += before.size
            self.right += int(np.sum(before == right))
            self.lost += int(np.sum((before == right) & (after != right)))
            self.gained += int(np.sum((before != right) & (after == right)))

    def as_json(self) -> dict[str, Any]:
        """The figures by name."""
        figures = {"reference": self.reference, "quantized": self.quantized, "drop": self.drop}
        return vars(self) | figures | {"interval": list(self.interval)}


def _answers(output: Any, form: OutputForm, rows: int) -> tuple[NDArray[Any], int]:
    """A row of answers for each of the batch, and the number of classes, or 0 if the model gives labels itself."""
    if isinstance(output, list) and output and isinstance(output[0], dict):
        return np.array([[max(scores, key=scores.get)] for scores in output]), 0
    values = np.atleast_1d(np.asarray(as_array(output)))
    if form.kind == "integers":
        return values.reshape(len(values), -1), 0
    if values.ndim == 1:
        values = values[:, None] if len(values) == rows else values[None]
    if values.shape[form.axis] == 1:  # Yes or no, as a probability or a logit.
        return (values > (0.5 if form.kind == "scores" else 0)).astype(int).reshape(len(values), -1), 2
    return values.argmax(axis=form.axis).reshape(len(values), -1), values.shape[form.axis]


def _spelled_as(answer: NDArray[Any], label: Any, count: int, classes: Classes) -> Any:
    """A label in the terms of the model's answers."""
    if isinstance(label, np.generic | np.ndarray) and label.size == 1:
        label = label.item()
    if answer.dtype.kind in "OU":
        return str(label)
    if not count and isinstance(label, int):
        return label
    return classes.index(label, count or len(classes.folders) or len(classes.indices))
