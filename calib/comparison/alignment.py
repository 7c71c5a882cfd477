"""Decide which of two models' values are set against each other."""

import re
from collections.abc import Mapping
from typing import Any

import numpy as np
from numpy.typing import NDArray

Pair = tuple[NDArray[Any], NDArray[Any]]

_MOST_ROWS = 1024
"""Matching takes time in the square of the rows. Lists of detections begin with those that matter."""
_FRAME = 256


def as_array(output: Any) -> NDArray[Any] | None:
    """One array for an output of any type, or None if it is empty. A classifier's maps become rows of their scores."""
    if isinstance(output, dict):
        return np.array(list(output.values()))
    if not isinstance(output, list):
        return None if output is None else np.asarray(output)
    items = [item for item in map(as_array, output) if item is not None]
    if len({item.shape for item in items}) > 1:
        return np.concatenate([item.reshape(-1) for item in items])
    return np.stack(items) if items else None


def without_filler(values: Mapping[str, Any], feed: Mapping[str, Any], padding: int) -> dict[str, Any]:
    """Inputs or outputs without the last `padding` rows, where they have a row for each of the batch in `feed`."""

    def rows(value: Any) -> int:
        return len(value) if isinstance(value, list) or np.ndim(value) else 0

    batches = {size for size in map(rows, feed.values()) if size > padding}
    return {name: value[:-padding] if rows(value) in batches else value for name, value in values.items()}


def real_positions(feed: Mapping[str, Any], shape: tuple[int, ...]) -> NDArray[np.bool_] | None:
    """Where an attention mask in `feed` marks padding in an output of this shape: False there, by batch and token."""
    for name, mask in feed.items():
        if _marks_real_tokens(name) and isinstance(mask, np.ndarray) and mask.ndim == 2 and len(shape) in (2, 3):
            # With a cache, the mask covers the past too.
            cached = len(shape) == 3 and any("past" in other for other in feed)
            real = (mask[:, -shape[1] :] if cached else mask) == 1
            if real.shape == shape[:2] and real.any() and not real.all() and mask.min() == 0:
                return np.asarray(real)
    return None


def _marks_real_tokens(name: str) -> bool:
    """In other masks, such as `key_padding_mask` and `bool_masked_pos`, a 1 means something else."""
    return re.fullmatch(r"(?!global)(.*(attention|attn|input)_?)?masks?([_.:]\d+)*", name.lower()) is not None


def matched_rows(wanted: NDArray[Any], actual: NDArray[Any]) -> Pair:
    """Pair up the rows of two lists that may differ in length and order, such as detections.

    Rows pair up if each is the other's nearest. Single values, such as scores, pair up in order of size.
    """
    differing = [
        axis for axis, sizes in enumerate(zip(wanted.shape, actual.shape, strict=False)) if len(set(sizes)) > 1
    ]
    if wanted.ndim != actual.ndim or len(differing) > 1 or wanted.ndim < 2:
        ours, theirs = wanted.reshape(-1, 1), actual.reshape(-1, 1)
    elif differing:
        ours, theirs = (np.moveaxis(a, differing[0], 0).reshape(a.shape[differing[0]], -1) for a in (wanted, actual))
    else:
        width = wanted.shape[-1] if wanted.ndim > 2 or len(wanted) > 1 or wanted.shape[-1] <= 7 else 1
        ours, theirs = wanted.reshape(-1, width), actual.reshape(-1, width)
    if ours.shape[1] == 1 or ours.dtype.kind != "f":
        length = min(ours.size, theirs.size)
        return np.sort(ours, None)[::-1][:length, None], np.sort(theirs, None)[::-1][:length, None]
    ours, theirs = ours[:_MOST_ROWS].astype(np.float64), theirs[:_MOST_ROWS].astype(np.float64)
    with np.errstate(all="ignore"):
        distances = np.square(ours).sum(axis=1)[:, None] - 2 * ours @ theirs.T + np.square(theirs).sum(axis=1)
    nearest = distances.argmin(axis=1)
    mutual = distances.argmin(axis=0)[nearest] == np.arange(len(ours))
    return ours[mutual], theirs[nearest[mutual]]


def mean_spectrum(sound: NDArray[Any]) -> NDArray[Any]:
    """One row of magnitudes by frequency, which a small change of timing leaves as it is."""
    track = np.pad(sound.reshape(-1).astype(np.float64), (0, -sound.size % _FRAME))
    power = np.square(np.abs(np.fft.rfft(track.reshape(-1, _FRAME) * np.hanning(_FRAME))))
    return np.asarray(np.sqrt(power.mean(axis=0, keepdims=True)))
