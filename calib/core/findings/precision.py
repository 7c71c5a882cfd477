"""Tensors that one 8-bit range serves badly."""

import numpy as np
from numpy.typing import NDArray

from calib.core import ranges
from calib.core.dump import Dump, Tensor
from calib.core.findings.finding import EXAMPLES, Finding, counted, example, listed
from calib.core.histogram import Floats
from calib.core.sqnr import ordinary_rows

LOW_SQNR = 18.0
"""In dB: three of the eight bits."""
WORTHWHILE_GAIN = 1.0
OUTLYING = 7.0


def low_sqnr(dump: Dump, sqnr: Floats) -> Finding | None:
    """The tensors under `LOW_SQNR` dB. Only those that are named pay for the search for a better range."""
    poor = np.flatnonzero(sqnr < LOW_SQNR)
    if not len(poor):
        return None
    examples, gains = [], []
    for tensor in _distinct(dump, poor, sqnr[poor]):
        chosen = (ranges.choose(tensor, method) for method in ("minmax", "mse"))
        plain, best = (ranges.squared_error(tensor, *ends) for ends in chosen)
        gains.append(10 * np.log10(plain / best) if 0 < best < plain else 0)
        remedy = f"mse gains {gains[-1]:.1f} dB" if gains[-1] >= WORTHWHILE_GAIN else "no other range does much better"
        examples.append(example(tensor.info, f"{sqnr[tensor.row]:.1f} dB with minmax; {remedy}"))
    summary = f"At 8 bits, the estimated SQNR of {counted(len(poor), 'tensor')} is under {LOW_SQNR:g} dB."
    advice = (
        "Try --method mse, and check with `calib compare`: a model may need the outliers that it clips."
        if max(gains) >= WORTHWHILE_GAIN
        else "If `calib compare` shows a loss, leave these in float or give them 16 bits."
    )
    return Finding("precision", "note", summary, advice, tuple(examples))


def outlier_channels(dump: Dump) -> Finding | None:
    """The inputs of weighted operators whose range is set by a few channels."""
    found: dict[int, tuple[NDArray[np.intp], float]] = {}
    for row in ordinary_rows(dump).tolist():
        if dump.catalog.tensors[row].layer_input and len(channels := dump.totals.channels[row]):
            peaks = np.fmax(-channels[:, 0], channels[:, 1])
            live = np.sort(peaks[peaks > 0])
            if floor := _least_outlier(live):
                outliers = np.flatnonzero(peaks >= floor)
                found[row] = outliers[np.argsort(-peaks[outliers])], float(live[-1] / live[len(live) // 2])
    if not found:
        return None
    examples = []
    for tensor in _distinct(dump, np.array(list(found)), -np.array([ratio for _, ratio in found.values()])):
        outliers, ratio = found[tensor.row]
        which = listed([str(channel) for channel in outliers[:EXAMPLES]], len(outliers))
        subject = f"channel {which} reaches" if len(outliers) == 1 else f"channels {which} reach"
        examples.append(example(tensor.info, f"{subject} {ratio:,.0f} times the median channel"))
    summary = f"Outlier channels set the range of {counted(len(found), 'tensor')}, leaving few levels for the rest."
    advice = "Smoothing moves them into the weights: see `calib quantize --help`."
    return Finding("channels", "note", summary, advice, tuple(examples))


def _least_outlier(peaks: Floats) -> float:
    """Of ascending peaks, the least that stands out, or 0. A long smooth tail, as Relu gives, does not."""
    if len(peaks) < 4 or peaks[-1] < OUTLYING * peaks[len(peaks) // 2]:
        return 0
    top = peaks[len(peaks) * 3 // 4 - 1 :]
    past_gap = top[1:][top[1:] >= OUTLYING * top[:-1]]
    past_crowd = peaks[peaks >= OUTLYING * peaks[(len(peaks) - 1) * 95 // 100]]
    return float(min([*past_gap[:1], *past_crowd[:1]], default=0))


def _distinct(dump: Dump, rows: NDArray[np.intp], scores: Floats) -> list[Tensor]:
    """The few of lowest score, without those that are only another's values reshaped."""
    tensors: dict[tuple[float | None, ...], Tensor] = {}
    for row in rows[np.argsort(scores, kind="stable")].tolist():
        tensor = Tensor(dump, row)
        tensors.setdefault((tensor.min, tensor.max), tensor)
        if len(tensors) == EXAMPLES:
            break
    return list(tensors.values())
