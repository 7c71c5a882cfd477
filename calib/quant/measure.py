"""How far a quantized model's values are from the float model's."""

import math
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray


@dataclass
class Error:
    """Sums over the samples of one tensor. Positions where the reference is NaN or Inf are left out."""

    signal: float = 0.0
    noise: float = 0.0
    product: float = 0.0
    reference_energy: float = 0.0
    actual_energy: float = 0.0
    rows: int = 0
    agreeing: int = 0

    def add(self, reference: NDArray[Any], actual: NDArray[Any]) -> None:
        """Count one sample. A result of another shape, or NaN or Inf in place of a number, is infinitely wrong."""
        if reference.shape != actual.shape:
            self.noise = math.inf
            return
        if not reference.size:
            return
        width = reference.shape[-1] if reference.ndim else 1
        reference, actual = reference.reshape(-1, width), actual.reshape(-1, width)
        step = max(1, (1 << 16) // width)  # Blocks that stay in cache as float64.
        for start in range(0, len(reference), step):
            self._add_rows(*(array[start : start + step].astype(np.float64) for array in (reference, actual)))

    def _add_rows(self, reference: NDArray[np.float64], actual: NDArray[np.float64]) -> None:
        width = reference.shape[1]
        if width > 1:
            self.rows += len(reference)
            self.agreeing += int(np.count_nonzero(reference.argmax(axis=1) == actual.argmax(axis=1)))
        finite = np.isfinite(reference)
        if not finite.all():
            reference, actual = np.where(finite, reference, 0), np.where(finite, actual, 0)
        if not np.isfinite(actual).all():
            self.noise = math.inf
            return
        self.product += _dot(reference, actual)
        self.reference_energy += _dot(reference, reference)
        self.actual_energy += _dot(actual, actual)
        difference = actual - reference
        if width > 1:
            # A softmax ignores a row's mean, and that of logits can be so large as to hide any error.
            sizes = np.maximum(finite.sum(axis=1, keepdims=True), 1)
            for rows in (reference, difference):
                rows -= rows.sum(axis=1, keepdims=True) / sizes * finite
        self.signal += _dot(reference, reference)
        self.noise += _dot(difference, difference)

    @property
    def sqnr(self) -> float:
        """In dB, after centring along the last axis unless that has one element. Inf if there is no error."""
        if not self.noise:
            return math.inf
        ratio = self.signal / self.noise
        return 10 * math.log10(ratio) if ratio else -math.inf

    @property
    def cosine(self) -> float:
        """Of the angle between all the reference's values and all the actual ones."""
        if self.noise == math.inf:
            return 0.0
        norms = math.sqrt(self.reference_energy) * math.sqrt(self.actual_energy)
        return min(self.product / norms, 1.0) if norms else float(self.reference_energy == self.actual_energy)

    @property
    def top1(self) -> float | None:
        """The share of rows along the last axis whose largest element is the same; None if rows have one element."""
        return self.agreeing / self.rows if self.rows else None


def arrays(output: Any) -> list[Any]:
    """The tensors of an output. A classifier's maps count as rows of their scores."""
    values = output if isinstance(output, list) else [] if output is None else [output]
    return [np.array(list(value.values())) if isinstance(value, dict) else value for value in values]


def _dot(a: NDArray[np.float64], b: NDArray[np.float64]) -> float:
    return float(np.einsum("ij,ij->", a, b))
