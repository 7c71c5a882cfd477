"""Measure one output over many samples, as its kind deserves."""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from calib.comparison import alignment
from calib.comparison.kinds import CLASSIFYING, Kind, OutputForm
from calib.comparison.language import TokenMeter
from calib.comparison.parts import ChannelSums, OutputPart
from calib.comparison.traits import OutputTraits
from calib.comparison.variation import Variation
from calib.core.catalog import MASK_FLOOR
from calib.core.metrics import ErrorSums, Rows, decibels, share_at_most

LEAST_SQNR = 10.0
LEAST_AGREEMENT = 0.85
MOST_KL = 0.3
"""In nats for each token. It raises perplexity by about a third."""
_ENOUGH = 8
"""Fewer answers than this prove nothing, and fewer values have no mean to speak of."""
_TIED_LOGITS = 0.1
"""Two logits are nearly tied within this share of the logits' standard deviation."""
_TIED_PROBABILITIES = 0.8
"""Two probabilities are nearly tied if the smaller is this share of the larger."""
_MOSTLY_LEVEL = 25
"""Rows are quantities, and no logits, if they have this many times more energy between samples than within one."""
_COLLAPSED = 1 / 25
"""An output that keeps less than this share of its energy between samples no longer follows the input."""
_FAINT = 0.25
"""A sample's logits count as having at least this share of the mean signal of the samples so far."""
_CONFIDENT = 0.25
"""A score from here up counts as a detection."""
_HARMLESS = 0.02
"""Scores that never move by more than this are sound, even if there is nothing to detect and so no signal."""


@dataclass(frozen=True)
class OutputError:
    """How one output differs from the float model's. A figure that means nothing for its kind is None."""

    kind: Kind
    sqnr: float | None
    """In dB: the float values' spread over the whole error, a bias included. Where there are parts, the worst's."""
    cosine: float | None = None
    top1: float | None = None
    """The share of rows with the same largest value. For integers, the share of equal values."""
    kl: float | None = None
    """The mean KL divergence from the float model's distribution, in nats for each token."""
    perplexity: float | None = None
    reference_perplexity: float | None = None
    psnr: float | None = None
    """In dB, with the range of the float images as the peak."""
    score_error: float | None = None
    """The mean change of the scores that reach 0.25 in either model."""
    note: str = ""
    """What a reader must know about how it was measured."""
    judged: bool = True
    """Whether it counts towards the model's score."""


class OutputMeter:
    """Running sums for one output."""

    def __init__(self, traits: OutputTraits, form: OutputForm) -> None:
        self.traits, self.kind, self._axis = traits, form.kind, form.axis
        self.variable = traits.variable and self.kind != "language-model logits"
        """Also set once the two models give different shapes."""
        self._sums = ErrorSums()
        self._width = 0
        self._channels: dict[int, ChannelSums | None] = {}
        self._samples = self._with_nan = self._mismatched = self._wanted_size = self._actual_size = 0
        self._size_error = 0
        """How many values one model gave more than the other, summed over samples."""
        self._rows = self._agreeing = self._tied = 0
        self._low, self._high = math.inf, -math.inf
        self._detections, self._detection_error, self._largest_score_error = 0, 0.0, 0.0
        self._tokens = TokenMeter(traits.generates)
        self._maybe_quantities = form.maybe_quantities
        self._variation: Variation | None = None

    def add(self, wanted: NDArray[Any], actual: NDArray[Any], feed: Mapping[str, Any]) -> float:
        """Count one sample, and give its own SQNR."""
        self._samples += 1
        self._mismatched += wanted.shape != actual.shape
        self._wanted_size += wanted.size
        self._actual_size += actual.size
        self._size_error += abs(wanted.size - actual.size)
        self.variable |= wanted.shape != actual.shape
        if not wanted.size or not actual.size:
            return math.inf if wanted.size == actual.size else 0.0
        real = None
        if self.variable and self.kind == "sound":
            wanted, actual = alignment.mean_spectrum(wanted), alignment.mean_spectrum(actual)
        elif self.variable and (wanted.shape != actual.shape or self.kind != "integers"):
            wanted, actual = alignment.matched_rows(wanted, actual)
        elif self.kind != "cache" and (real := alignment.real_positions(feed, wanted.shape)) is not None:
            if wanted.ndim == 2 and self.kind in CLASSIFYING:  # The tokens are the classes, as in question answering.
                wanted, actual = np.where(real, wanted, -np.inf), np.where(real, actual, -np.inf)
            else:
                wanted, actual = wanted[real], actual[real]
        if self.kind == "integers":
            equal = int(np.count_nonzero(wanted == actual))
            self._rows, self._agreeing = self._rows + wanted.size, self._agreeing + equal
            return decibels(wanted.size, wanted.size - equal)

        ours, theirs = self._as_rows(wanted), self._as_rows(actual)
        if self.kind == "logits" and ours.min() <= MASK_FLOOR and np.ptp(ours) > -MASK_FLOOR / 2:
            ours = np.where(ours <= MASK_FLOOR, -np.inf, ours)  # A mask's fill is no signal.
        before_softmax = self.kind == "language-model logits" or self.traits.feeds_softmax
        sums = ErrorSums.of(ours, theirs, forgive_shift=before_softmax and ours.shape[1] > 1)
        self._sums.merge(sums)
        self._with_nan += sums.count < ours.size and bool(np.isnan(ours).any())
        self._width = max(self._width, ours.shape[1])
        self._count_variation(wanted, actual)
        if self.kind in CLASSIFYING and not self.variable:
            choices = self._count_agreement(ours, theirs)
            if self.kind == "language-model logits":
                self._tokens.add(ours, theirs, choices, feed.get(self.traits.tokens, []), real)
        elif self.kind == "image":
            self._low, self._high = min(self._low, float(ours.min())), max(self._high, float(ours.max()))
        elif self.kind == "scores":
            self._count_scores(ours, theirs)
        # A sample with nothing to detect has no signal. Its scores' error is set against one faint detection.
        parts = self._count_channels(wanted, actual)
        own = decibels(max(sums.signal, _CONFIDENT**2), sums.noise) if self.kind == "scores" else sums.sqnr
        if self.kind == "logits" and self._sums.count:
            # Nor do two logits that nearly tie have any. Their error is set against a share of the usual signal.
            own = max(own, decibels(_FAINT * sums.count * self._sums.signal / self._sums.count, sums.noise))
        return min([own, *(decibels(max(p.signal, _CONFIDENT**2 * p.scores), p.noise) for p in parts)])

    def result(self, judged: bool, count_length: bool = True) -> OutputError:
        """The figures so far."""
        top1 = self._agreeing / self._rows if self._rows else None
        notes = [self._variable_note()] if self.variable else []
        if self.kind == "integers":
            return OutputError(self.kind, None, top1=top1, note="; ".join(notes), judged=judged)
        sums, sqnr = self._sums, self._sums.sqnr
        if not sums.count and self._wanted_size != self._actual_size:
            sqnr = 0.0  # One model never gave anything, so all of the signal is lost.
        elif self._width == 1 and self.kind == "values" and sums.count >= _ENOUGH and not self.variable:
            sqnr = sums.sqnr_about_mean
        kind = self.kind
        if self._is_mostly_level() or self._has_collapsed():
            kind, top1, sqnr = "values", None, decibels(self._energies_between_samples()[0], sums.noise)
            notes.append("judged by how it changes between samples")
        if (part := self._worst_part()) and part.sqnr < sqnr:
            sqnr = part.sqnr
            notes.append("judged by its scores" if part.scores else "judged by its worst part, as their scales differ")
        if count_length and (by_length := self._length_sqnr()) < sqnr:
            sqnr = by_length
            notes.append("judged by the error of its length")
        if sums.noise == math.inf:
            notes.append("the quantized model gives NaN or Inf")
        if self._with_nan:
            notes.append(f"the float model gives NaN on {self._with_nan:,} of {self._samples:,} samples, left out")
            sqnr = sqnr if sums.count else -math.inf
        if not self._wanted_size and not self._actual_size:
            notes = ["empty in both models on every sample, so nothing was measured"]
        peak = self._high - self._low
        return OutputError(
            kind,
            sqnr,
            cosine=sums.cosine,
            top1=top1,
            kl=self._tokens.kl,
            reference_perplexity=self._tokens.perplexities[0],
            perplexity=self._tokens.perplexities[1],
            psnr=decibels(peak**2 * sums.count, sums.noise) if 0 < peak < math.inf else None,
            score_error=self._detection_error / self._detections if self._detections else None,
            note="; ".join(notes),
            judged=judged,
        )

    def fault(self) -> str:
        """Why the output is plainly broken, as the end of a sentence about it, or "" if it is not."""
        if self._sums.noise == math.inf:
            return "holds NaN or Inf"
        if self._with_nan and not self._sums.count:
            return "cannot be judged: the float model gives only NaN, so check the data"
        if fault := self.length_fault():
            return fault
        # Among few detections, one more or less is a large share of the length, and no fault.
        sqnr, part = self.result(True, count_length=False).sqnr, self._worst_part()
        by_scores = self.kind == "scores" or (part is not None and part.scores and self._sums.sqnr >= LEAST_SQNR)
        if sqnr is not None and sqnr < LEAST_SQNR and not (by_scores and self._largest_score_error < _HARMLESS):
            return f"has an SQNR of only {sqnr:z.1f} dB"
        if (kl := self._tokens.kl) is not None:  # Many next tokens are about as likely, so agreement says little.
            return f"has a KL divergence of {kl:.2f}" if kl > MOST_KL else ""
        if self._is_mostly_level():
            return ""
        if self._rows >= _ENOUGH and share_at_most(self._agreeing + self._tied, self._rows) < LEAST_AGREEMENT:
            return f"gives the float model's answer only {self._agreeing / self._rows:.0%} of the time"
        return ""

    def length_fault(self) -> str:
        """The fault of an output that is far too short or too long, which is plain whatever its values are."""
        fewer, more = sorted((self._wanted_size, self._actual_size))
        if self._mismatched >= _ENOUGH / 2 and more > 1.5 * fewer:
            return f"has {self._actual_size:,} values where the float model's has {self._wanted_size:,}"
        return ""

    def _length_sqnr(self) -> float:
        """The length taken as a number to get right: a tenth of the detections lost is 20 dB."""
        return decibels(max(self._wanted_size, self._actual_size) ** 2, self._size_error**2)

    def _count_variation(self, wanted: NDArray[Any], actual: NDArray[Any]) -> None:
        """Only as long as every sample gives rows of one width."""
        steady = wanted.ndim == 2 and not self.variable
        self._maybe_quantities &= steady and (not self._variation or self._variation.width == wanted.shape[1])
        if self._maybe_quantities:
            self._variation = self._variation or Variation(wanted.shape[1])
            self._variation.add(wanted, actual)

    def _energies_between_samples(self) -> tuple[float, float]:
        return self._variation.energies() if self._maybe_quantities and self._variation else (0.0, 0.0)

    def _is_mostly_level(self) -> bool:
        return self._energies_between_samples()[0] > _MOSTLY_LEVEL * self._sums.signal

    def _has_collapsed(self) -> bool:
        wanted, actual = self._energies_between_samples()
        return actual < _COLLAPSED * wanted

    def _as_rows(self, values: NDArray[Any]) -> Rows:
        if self.kind == "image" and values.ndim == 4:  # A row for each colour plane.
            planes = np.moveaxis(values, self._axis, 1)
            return planes.reshape(-1, planes.shape[2] * planes.shape[3])
        if self._axis != -1 and values.ndim > 2:
            values = np.moveaxis(values, self._axis, -1)
        return values.reshape(-1, values.shape[-1] if values.ndim else 1)

    def _count_agreement(self, wanted: Rows, actual: Rows) -> NDArray[np.intp]:
        """Count equal answers and changed ones that were nearly tied, and give the float model's answers."""
        ours, theirs = wanted.argmax(axis=1), actual.argmax(axis=1)
        changed = np.flatnonzero(ours != theirs)
        best, chosen = wanted[changed, ours[changed]], wanted[changed, theirs[changed]]
        deviation = math.sqrt(self._sums.signal / max(self._sums.count, 1))
        least = best * _TIED_PROBABILITIES if self.kind == "probabilities" else best - _TIED_LOGITS * deviation
        self._rows += len(ours)
        self._agreeing += len(ours) - len(changed)
        self._tied += int(np.count_nonzero(chosen >= least))
        return np.asarray(ours)

    def _count_scores(self, wanted: NDArray[Any], actual: NDArray[Any]) -> None:
        errors = np.abs(actual - wanted)
        detected = errors[np.maximum(wanted, actual) >= _CONFIDENT]
        self._detections += detected.size
        self._detection_error += float(detected.sum(dtype=np.float64))
        self._largest_score_error = max(self._largest_score_error, float(errors.max()))

    def _count_channels(self, wanted: NDArray[Any], actual: NDArray[Any]) -> list[OutputPart]:
        """Keep sums by channel along each axis that may hold parts, and give this sample's parts."""
        if self.kind in ("cache", "image", "sound", "scores", "probabilities", "language-model logits"):
            return []
        # One layer can give a few quantities in different units. Only a Concat joins more.
        most = 4096 if self.traits.joined else 16
        found: list[OutputPart] = []
        axes = (-1, 1) if wanted.ndim > 2 else (-1,) if wanted.ndim == 2 or (wanted.ndim and self.traits.joined) else ()
        for axis in sorted(axes, key=wanted.shape.__getitem__):  # There are usually fewer channels than positions.
            size, known = wanted.shape[axis], self._channels.get(axis)
            if not 1 < size <= most or (axis in self._channels and (not known or len(known.bounded) != size)):
                self._channels[axis] = None
                continue
            sums = ChannelSums(wanted, actual, axis)
            if self.traits.joined and not found:
                found = sums.parts(self.kind == "boxes and scores")
                for part in (part for part in found if part.scores):
                    self._count_scores(wanted.take(part.channels, axis), actual.take(part.channels, axis))
            if known:
                sums.merge(known)
            self._channels[axis] = sums
        return found

    def _worst_part(self) -> OutputPart | None:
        # In a few values, one may be small by chance.
        usable = [sums for sums in self._channels.values() if sums and (self.traits.joined or sums.count >= _ENOUGH)]
        parts = [part for sums in usable for part in sums.parts(self.kind == "boxes and scores")]
        return min(parts, key=lambda part: part.sqnr, default=None)

    def _variable_note(self) -> str:
        differs = f"its length differs on {self._mismatched:,} of {self._samples:,} samples"
        cause = differs if self._mismatched else "its length or order depends on the data"
        if self.kind == "integers":
            return cause
        return f"{cause}, so {'mean spectra' if self.kind == 'sound' else 'the rows that match'} are compared"
