"""How far one array is from another, as sums that add up over samples. Every function takes rows of values."""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

Rows = NDArray[Any]
"""Two axes: a row for each position, and its values."""

_BLOCK = 1 << 16
"""Arrays are measured this many values at a time, which stay in the processor's cache."""
_Z = 1.96
"""Intervals hold the true value 95 times in 100."""


def decibels(signal: float, noise: float) -> float:
    """10 log10(signal / noise): Inf without noise, and -Inf without signal or where the noise is not finite."""
    if noise == 0:
        return math.inf
    ratio = signal / noise
    return 10 * math.log10(ratio) if ratio > 0 else -math.inf


@dataclass
class ErrorSums:
    """What SQNR and cosine need. Positions where the reference is NaN or Inf are left out."""

    count: int = 0
    signal: float = 0.0
    """The reference's energy about each row's mean: a large mean carries no information, and would hide any error."""
    noise: float = 0.0
    """The difference's energy. It is Inf once a NaN or an Inf has stood in place of a number."""
    total: float = 0.0
    """The sum of the reference's values."""
    energy: float = 0.0
    """The sum of their squares."""
    product: float = 0.0
    actual_energy: float = 0.0

    @classmethod
    def of(cls, reference: Rows, actual: Rows, *, forgive_shift: bool = False) -> "ErrorSums":
        """Measure rows. With `forgive_shift`, a constant added to a whole row is no error, as before a Softmax."""
        sums = cls()
        for wanted, got in _blocks(reference, actual):
            with np.errstate(all="ignore"):
                block = cls._of_block(wanted, got, None, forgive_shift)
                if not math.isfinite(block.energy + block.noise):
                    known = np.isfinite(wanted)
                    wanted, got = (np.where(known, rows, 0).astype(np.float64) for rows in (wanted, got))
                    block = cls._of_block(wanted, got, known, forgive_shift)
            sums.merge(block)
        return sums

    @classmethod
    def _of_block(cls, wanted: Rows, got: Rows, known: Rows | None, forgive_shift: bool) -> "ErrorSums":
        def centred(rows: Rows) -> Rows:
            if known is None:
                return np.asarray(rows - rows.mean(axis=1, keepdims=True))
            means = rows.sum(axis=1, keepdims=True) / np.maximum(known.sum(axis=1, keepdims=True), 1)
            return np.asarray(rows - means * known)

        difference = centred(got - wanted) if forgive_shift else got - wanted
        spread = centred(wanted) if wanted.shape[1] > 1 else wanted
        noise = _dot(difference, difference)
        return cls(
            count=wanted.size if known is None else int(known.sum()),
            signal=_dot(spread, spread),
            noise=noise if math.isfinite(noise) else math.inf,
            total=float(wanted.sum()),
            energy=_dot(wanted, wanted),
            product=_dot(wanted, got),
            actual_energy=_dot(got, got),
        )

    def merge(self, other: "ErrorSums") -> None:
        """Add another's sums to these."""
        for name, value in vars(other).items():
            setattr(self, name, getattr(self, name) + value)

    @property
    def sqnr(self) -> float:
        """In dB. Where the rows are flat, their level is the signal."""
        return decibels(self.signal if self.signal > 1e-12 * self.energy else self.energy, self.noise)

    @property
    def sqnr_about_mean(self) -> float:
        """In dB, with the signal taken about the mean of all the values, unless they are all alike."""
        spread = self.energy - self.total**2 / max(self.count, 1)
        return decibels(spread if spread > 1e-12 * self.energy else self.energy, self.noise)

    @property
    def cosine(self) -> float:
        """Of the angle between all the reference's values and all the actual ones."""
        if self.noise == math.inf:
            return 0.0
        norms = math.sqrt(self.energy) * math.sqrt(self.actual_energy)
        return min(self.product / norms, 1.0) if norms else float(self.energy == self.actual_energy)


def divergence(reference: Rows, actual: Rows) -> tuple[float, NDArray[np.float64]]:
    """For rows of logits: the sum of KL(softmax(reference) || softmax(actual)) in nats, and log(sum(exp(row))).

    The second result has shape (2, rows), with the reference first.
    """
    total, normalizers = 0.0, [np.empty((2, 0))]
    with np.errstate(all="ignore"):
        for wanted, got in _blocks(reference, actual):
            (weights, mass, wanted_log), (_, _, got_log) = _exponentials(wanted), _exponentials(got)
            gaps = np.vecdot(weights, wanted - got)
            if not np.isfinite(gaps).all():  # A masked logit of -Inf has no weight.
                gaps = np.vecdot(weights, np.where(weights > 0, wanted - got, 0))
            total += float(np.sum(gaps / mass - wanted_log + got_log))
            normalizers.append(np.stack([wanted_log, got_log]))
    return math.inf if math.isnan(total) else max(total, 0.0), np.concatenate(normalizers, axis=1)


def share_at_most(hits: int, trials: int) -> float:
    """The upper end of Wilson's 95% interval for a share."""
    if not trials:
        return 1.0
    margin = _Z * math.sqrt(hits * (trials - hits) / trials + _Z**2 / 4)
    return (hits + _Z**2 / 2 + margin) / (trials + _Z**2)


def paired_interval(lost: int, gained: int, trials: int) -> tuple[float, float]:
    """Agresti and Min's 95% interval for (lost - gained) / trials, where two models answer the same questions."""
    n, difference = trials + 2, lost - gained
    margin = _Z * math.sqrt(lost + gained + 1 - difference**2 / n)
    return max((difference - margin) / n, -1.0), min((difference + margin) / n, 1.0)


def _blocks(reference: Rows, actual: Rows) -> Iterator[tuple[Rows, Rows]]:
    """Large float32 arrays stay float32, which is twice as fast. The blocks' sums are added in float64."""
    large = reference.size > _BLOCK // 4 and reference.shape[1] > 1
    dtype = np.float32 if large and reference.dtype in (np.float16, np.float32) else np.float64
    step = max(1, _BLOCK // max(reference.shape[1], 1))
    for start in range(0, len(reference) if reference.size else 0, step):
        wanted, got = (rows[start : start + step].astype(dtype, copy=False) for rows in (reference, actual))
        yield wanted, got


def _exponentials(logits: Rows) -> tuple[Rows, NDArray[np.float64], NDArray[np.float64]]:
    """exp(logits - the row's largest), each row's sum of those, and each row's log(sum(exp(logits)))."""
    largest = logits.max(axis=1, keepdims=True)
    weights = logits - largest
    mass = np.exp(weights, out=weights).sum(axis=1).astype(np.float64)
    return weights, mass, np.log(mass) + largest[:, 0]


def _dot(a: Rows, b: Rows) -> float:
    # For float64, BLAS starts threads, which then spin and slow down the model that runs next.
    return float(np.vdot(a, b) if a.dtype == np.float32 else np.einsum("ij,ij->", a, b))
