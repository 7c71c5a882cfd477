"""What single samples do to the ranges."""

from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from calib.core.dump import Dump
from calib.core.estimates import ordinary_rows
from calib.core.findings.finding import EXAMPLES, Finding, counted, example, is_fed, listed
from calib.core.histogram import Floats

CELLS = 1 << 20
"""The most (sample, tensor) pairs that are read, which keeps a long recording quick to show."""
BANDS = 4
STRETCH, STRETCHED_SHARE = 2.0, 0.1
INPUT_STRETCH = 10.0
"""Enough by itself, since a normalization early in the model keeps a broken input from the other ranges."""
GROWTH, GROWN_SHARE = 0.2, 0.25
FEW = 16


class SampleReach(NamedTuple):
    """How far each sample reaches from zero, since a quantizer's range holds zero."""

    rows: NDArray[np.intp]
    """The tensors that were examined."""
    distances: Floats
    """(samples, rows, 2): below and above zero. Both are 0 where a sample gave no value."""
    seen: NDArray[np.intp]
    """For each row, how many samples gave a value."""


def sample_name(dump: Dump, position: int) -> str:
    """A sample's file name or row, with its dataset if the dump has several."""
    label = str(dump.samples.label[position])
    return f"{label} of {dump.datasets[dump.samples.dataset[position]].name}" if len(dump.datasets) > 1 else label


def read_reach(dump: Dump) -> SampleReach:
    """Of every ordinary tensor, or of a few bands of them if that passes `CELLS`."""
    rows, samples = ordinary_rows(dump), len(dump.samples)
    bands = [rows] if len(rows) else []
    if len(rows) * samples > CELLS:
        # Neighbours are stored together, so they are far cheaper to read than scattered tensors.
        bands = [band[: max(1, CELLS // samples // BANDS)] for band in np.array_split(rows, min(BANDS, len(rows)))]
        bands = [band[band < band[0] + 2 * len(band)] for band in bands]
    parts = [dump.samples.extremes[:, band[0] : band[-1] + 1].take(band - band[0], axis=1) for band in bands]
    reach = np.concatenate([np.empty((samples, 0, 2)), *parts], axis=1)
    seen = samples - np.isnan(reach[..., 0]).sum(axis=0)
    reach[..., 0] *= -1
    return SampleReach(np.concatenate([rows[:0], *bands]), np.fmax(reach, 0, out=reach), seen)


def nonfinite(dump: Dump) -> Finding | None:
    """The tensors at which samples first held NaN or Inf."""
    origins = dump.samples.first_nonfinite
    bad = np.flatnonzero(origins >= 0)
    if not len(bad):
        return None
    examples = []
    for first in np.sort(np.unique(origins[bad], return_index=True)[1])[:EXAMPLES]:
        row = origins[bad[first]]
        samples = bad[origins[bad] == row]
        examples.append(
            example(dump.catalog.tensors[row], f"{_kinds(dump, row)} starts here in {_names(dump, samples)}")
        )
    origin = dump.catalog.tensors[origins[bad[0]]]
    summary = (
        f"{_kinds(dump, origins[bad[0]])} first appears in {origin.name}, in {_names(dump, bad[:1])}; "
        f"{len(bad):,} of {counted(len(dump.samples), 'sample')} held NaN or Inf."
    )
    cause = (
        "Mend or remove that data." if is_fed(origin) else f"Check what its {origin.operator or 'operator'} is given."
    )
    advice = f"{cause} Ranges hold the finite values only."
    return Finding("nonfinite", "error", summary, advice, tuple(examples) if len(bad) > 1 else ())


def find_stretchers(dump: Dump, reach: SampleReach) -> dict[int, Floats]:
    """By position, worst first, the samples that stretch many ranges: how much for each row, or 0 if not at all."""
    samples, tensors, _ = reach.distances.shape
    # A few broken files would hide each other, so the yardstick leaves out the farthest few samples.
    spared = min(5, 1 + samples // 32)
    if samples < 3 or not tensors:
        return {}
    # Chance alone spreads a handful of samples widely, so with few it takes more to stand out.
    factor = np.where(reach.seen >= spared + 2, np.maximum(STRETCH, 2 * FEW / np.maximum(reach.seen, 1)), np.inf)
    usual = _nth_greatest(reach.distances, spared)
    width = np.where(usual.any(axis=1), usual.sum(axis=1), np.inf)
    # To pass the factor, a sample must add half of the excess on one side or the other.
    beyond = reach.distances > usual + ((factor - 1) * width / 2)[:, None]
    suspects = np.flatnonzero(beyond.reshape(samples, -1).any(axis=1))
    ratios = np.maximum(reach.distances[suspects], usual).sum(axis=2) / width
    ratios[ratios < factor] = 0
    counts = np.count_nonzero(ratios, axis=1)
    order = np.lexsort((-ratios.max(axis=1), -counts))
    fed = [is_fed(dump.catalog.tensors[row]) for row in reach.rows.tolist()]
    guilty = (counts >= STRETCHED_SHARE * tensors) | (ratios[:, fed] >= INPUT_STRETCH).any(axis=1)
    return {int(suspects[i]): ratios[i] for i in order[guilty[order]]}


def stretched(dump: Dump, reach: SampleReach, stretchers: dict[int, Floats]) -> Finding | None:
    """The samples that stretch many ranges."""
    if not stretchers:
        return None
    worst, *others = stretchers
    ratios = stretchers[worst]
    hit = np.flatnonzero(ratios)
    summary = (
        f"{_names(dump, np.array([worst]))} alone stretches {len(hit):,} of the "
        f"{counted(len(reach.rows), 'range')} examined, typically {np.sort(ratios[hit])[len(hit) // 2]:,.1f} times."
    )
    if others:
        summary += f" Also far out: {_names(dump, np.array(others))}."
    first = example(dump.catalog.tensors[reach.rows[hit[0]]], f"the first, {ratios[hit[0]]:,.1f} times as wide")
    advice = "That is often a broken file or other preprocessing. If so, remove it and record again."
    return Finding("sample", "warning", summary, advice, (first,))


def unsettled(reach: SampleReach, stretchers: dict[int, Floats]) -> Finding | None:
    """Ranges that were still growing in the second half of the samples, those that stretch them apart."""
    samples, tensors, _ = reach.distances.shape
    advice = "More samples would likely change the ranges: record more, and `calib merge` the dumps."
    if samples < FEW:
        return Finding("unsettled", "note", f"Only {counted(samples, 'sample')}: too few to settle the ranges.", advice)
    distances = np.delete(reach.distances, list(stretchers), axis=0) if stretchers else reach.distances
    early, late = (half.max(axis=0, initial=0) for half in np.array_split(distances, 2))
    grown = int((np.maximum(early, late).sum(axis=1) > (1 + GROWTH) * early.sum(axis=1)).sum())
    if not grown or grown < GROWN_SHARE * tensors:
        return None
    summary = (
        f"The ranges have not settled: the second half of the samples widened {grown:,} of the "
        f"{tensors:,} examined by over {GROWTH:.0%}."
    )
    return Finding("unsettled", "note", summary, advice)


def _nth_greatest(values: Floats, n: int) -> Floats:
    """Along the first axis, counting from 0. Of many, it takes the greatest of each of 256 interleaved groups first."""
    whole = len(values) // 256 * 256
    if whole:
        values = np.concatenate([values[:whole].reshape(-1, 256, *values.shape[1:]).max(axis=0), values[whole:]])
    return np.asarray(np.sort(values, axis=0)[-1 - n])


def _kinds(dump: Dump, row: int) -> str:
    _, nans, infs = dump.totals.counts[row]
    return "NaN" if not infs else "Inf" if not nans else "NaN or Inf"


def _names(dump: Dump, positions: NDArray[np.intp]) -> str:
    return listed([sample_name(dump, position) for position in positions[:EXAMPLES]], len(positions))
