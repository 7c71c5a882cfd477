"""Count both models' right answers, where samples have labels."""

from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from calib.comparison.alignment import as_array
from calib.comparison.kinds import OutputForm
from calib.core.errors import CalibError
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

    def add(self, wanted: Any, actual: Any, truth: Any, form: OutputForm) -> None:
        """Count a sample's answers. `truth` has a label for each, or for the first few; a negative one is left out."""
        labels = np.asarray(truth).reshape(-1)
        ours, theirs = (self._answers(output, labels, form)[: len(labels)] for output in (wanted, actual))
        if not len(ours) == len(theirs) == len(labels):
            raise CalibError(f"a sample has {len(labels)} labels, but the output {self.output!r} gives {len(ours)}")
        if ours.dtype.kind in "OU" or labels.dtype.kind in "OU":
            ours, theirs, labels = ours.astype(str), theirs.astype(str), labels.astype(str)
        else:
            ours, theirs, labels = ours[labels >= 0], theirs[labels >= 0], labels[labels >= 0]
        before, after = ours == labels, theirs == labels
        self.count += len(labels)
        self.right += int(before.sum())
        self.lost += int((before & ~after).sum())
        self.gained += int((after & ~before).sum())

    def as_json(self) -> dict[str, Any]:
        """The figures by name."""
        figures = {"reference": self.reference, "quantized": self.quantized, "drop": self.drop}
        return vars(self) | figures | {"interval": list(self.interval)}

    def _answers(self, output: Any, labels: NDArray[Any], form: OutputForm) -> NDArray[Any]:
        if isinstance(output, list) and output and isinstance(output[0], dict):
            return np.array([max(scores, key=scores.get) for scores in output])
        values = np.atleast_1d(as_array(output))  # type: ignore[arg-type]
        if form.kind == "integers":
            return values.reshape(-1)
        if labels.dtype.kind in "OU":
            raise CalibError(f"the label {str(labels[0])!r} is not the number of a class of the output {self.output!r}")
        one_each = values.shape[form.axis] == 1 or (values.ndim == 1 and len(values) == len(labels))
        classes = 2 if one_each else values.shape[form.axis]
        if labels.max() >= classes:
            raise CalibError(
                f"a label is {labels.max()}, but the output {self.output!r} has classes 0 to {classes - 1}"
            )
        if one_each:  # Yes or no, as a probability or a logit.
            return np.asarray(values.reshape(-1) > (0.5 if form.kind == "scores" else 0), int)
        answers = values.argmax(axis=form.axis).reshape(-1)
        if len(answers) > len(values) and len(answers) != len(labels):
            shape = " x ".join(map(str, values.shape))
            raise CalibError(f"the output {self.output!r} of shape {shape} does not give one class for each label")
        return np.asarray(answers)
