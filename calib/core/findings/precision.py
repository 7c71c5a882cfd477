"""Tensors that a quantizer rounds, and that one 8-bit range serves badly."""

from collections.abc import Iterable

import numpy as np
from numpy.typing import NDArray

from calib.core.dump import Dump, Tensor
from calib.core.estimates import RoundingEstimates, ordinary_rows
from calib.core.findings.finding import EXAMPLES, Finding, counted, example, listed
from calib.core.histogram import Floats

LOW_SQNR = 18.0
"""In dB: three of the eight bits."""
HARMFUL = 0.01
"""The output noise from which one tensor matters. That is 20 dB, the least that a whole model should keep."""
OUTLYING = 7.0


def find(dump: Dump, estimates: RoundingEstimates) -> list[Finding]:
    """The findings on precision and on outlier channels. That with the most harmful tensor comes first."""
    rows = ordinary_rows(dump)
    rows = rows[_rounded(dump)[rows]]
    # The most harmful first, then those whose harm is unknown, by their own SQNR.
    rows = rows[np.lexsort((estimates.sqnr[rows], -estimates.output_noise[rows]))]
    rank = {dump.catalog.tensors[row].key: position for position, row in enumerate(rows.tolist())}
    found = filter(None, [_imprecise(dump, estimates, rows), _outlier_channels(dump, rows)])
    return sorted(found, key=lambda finding: rank[finding.examples[0].key])


def _rounded(dump: Dump) -> NDArray[np.bool_]:
    """By row, whether a quantizer rounds it. Without sensitivity, that is known only of the inputs of weights."""
    if dump.sensitivity is not None:
        return dump.sensitivity.rounded
    return np.array([info.layer_input for info in dump.catalog.tensors], bool)


def _imprecise(dump: Dump, estimates: RoundingEstimates, rows: NDArray[np.intp]) -> Finding | None:
    """The tensors whose rounding harms the outputs or, where that is unknown, whose own SQNR is low."""
    noise, harm = estimates.output_noise[rows], estimates.harm
    poor = rows[np.where(np.isnan(noise), estimates.sqnr[rows] < LOW_SQNR, noise >= HARMFUL)]
    if not len(poor):
        return None
    examples = []
    for tensor in _first_distinct(dump, poor.tolist()):
        share = (
            "" if np.isnan(harm[tensor.row]) else f", and {harm[tensor.row]:.0%} of the estimated harm to the outputs"
        )
        examples.append(example(tensor.info, f"{estimates.sqnr[tensor.row]:.1f} dB of SQNR{share}"))
    summary = f"8 bits are likely too few for {counted(len(poor), 'tensor')}."
    advice = "`calib quantize` weighs this itself. With another quantizer, leave these in float or give them 16 bits."
    return Finding("precision", "note", summary, advice, tuple(examples))


def _outlier_channels(dump: Dump, rows: NDArray[np.intp]) -> Finding | None:
    """The inputs of weighted layers whose range is set by a few channels."""
    found: dict[int, tuple[NDArray[np.intp], float]] = {}
    for row in rows.tolist():
        if dump.catalog.tensors[row].layer_input and len(channels := dump.totals.channels[row]):
            peaks = np.fmax(-channels[:, 0], channels[:, 1])
            live = np.sort(peaks[peaks > 0])
            if floor := _least_outlier(live):
                outliers = np.flatnonzero(peaks >= floor)
                found[row] = outliers[np.argsort(-peaks[outliers])], float(live[-1] / live[len(live) // 2])
    if not found:
        return None
    examples = []
    for tensor in _first_distinct(dump, found):
        outliers, ratio = found[tensor.row]
        which = listed([str(channel) for channel in outliers[:EXAMPLES]], len(outliers))
        subject = f"channel {which} reaches" if len(outliers) == 1 else f"channels {which} reach"
        examples.append(example(tensor.info, f"{subject} {ratio:,.0f} times the median channel"))
    summary = f"Outlier channels set the range of {counted(len(found), 'tensor')}, leaving few levels for the rest."
    advice = "Smoothing moves them into the weights, and `calib quantize` applies it where it helps."
    return Finding("channels", "note", summary, advice, tuple(examples))


def _least_outlier(peaks: Floats) -> float:
    """Of ascending peaks, the least that stands out, or 0. A long smooth tail, as Relu gives, does not."""
    if len(peaks) < 4 or peaks[-1] < OUTLYING * peaks[len(peaks) // 2]:
        return 0
    top = peaks[len(peaks) * 3 // 4 - 1 :]
    past_gap = top[1:][top[1:] >= OUTLYING * top[:-1]]
    past_crowd = peaks[peaks >= OUTLYING * peaks[(len(peaks) - 1) * 95 // 100]]
    return float(min([*past_gap[:1], *past_crowd[:1]], default=0))


def _first_distinct(dump: Dump, rows: Iterable[int]) -> list[Tensor]:
    """The first few, without those that are only another's values reshaped."""
    tensors: dict[tuple[float | None, ...], Tensor] = {}
    for row in rows:
        tensor = Tensor(dump, row)
        tensors.setdefault((tensor.min, tensor.max), tensor)
        if len(tensors) == EXAMPLES:
            break
    return list(tensors.values())
