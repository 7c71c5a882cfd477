"""Round each layer's weights, and correct its bias, so that its output on real inputs changes least.

The error of each rounded weight is passed on to those not yet rounded, as far as their inputs are correlated (GPTQ).
"""

from typing import Any

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from calib.core.ranges import Grid, Range
from calib.quant import layers, placing, rounding
from calib.quant.drafting import Draft, Fit
from calib.quant.layers import Layer
from calib.quant.network import Array
from calib.quant.trials import Trial

_ROWS = 16384
"""About this many of a layer's input vectors are drawn from all the samples."""
_BLOCK = 1600
"""Correlations are kept only within blocks of so many inputs, which bounds time and memory."""
_BATCH = 128
_DAMPING = 0.01
_ROUNDING = 1e-3
"""Covers the error of the products, which is all that is left of them where the input is constant."""


def fit(draft: Draft, trial: Trial) -> dict[str, Fit]:
    """For the layers whose input a session can give."""
    visible, rng = set(draft.network.visible()), np.random.default_rng(0)
    groups = [
        sharing
        for sharing in layers.by_weight(draft.layers)
        if all(layer.input in visible and layer.channel_axis for layer in sharing)
    ]
    grids = placing.place(draft.network, draft.layers, draft.subject.target, draft.ranges).grids
    inputs = {
        layer: _Inputs(layer, draft.subject.target.grid, draft.ranges[grids.get(layer.input, layer.input)])
        for sharing in groups
        for layer in sharing
    }
    for tensors in trial.outputs(draft.network, [layer.input for layer in inputs]):
        for layer, own in inputs.items():
            own.add(_rows(layer, tensors[layer.input], -(-_ROWS // len(trial.feeds)), rng))
    fits: dict[str, Fit] = {}
    for sharing in groups:
        seen = [inputs.pop(layer) for layer in sharing]
        if not all(each.count and np.isfinite(each.sums).all() for each in seen):
            continue
        kernel, scales = sharing[0].kernel, rounding.scales(draft, sharing)
        if sharing[0].node.operator == "ConvTranspose":
            rounded = rounding.nearest(kernel, scales)
        else:
            power = sum(each.covariance() for each in seen)
            rounded = _rounded(kernel, scales, np.asarray(power), draft.subject.target.weight_limit)
        for layer, each in zip(sharing, seen, strict=True):
            exact, seen_rounded = each.sums * each.step / each.count
            fits[layer.name] = Fit(
                rounded, scales, layer.response(kernel, exact) - layer.response(rounded, seen_rounded)
            )
    return fits


class _Inputs:
    """Sums over the vectors that meet a layer's weights, in steps of their grid."""

    def __init__(self, layer: Layer, grid: Grid, whole: Range) -> None:
        self.step, below = grid.encode(*whole)
        self._levels = -below, grid.steps - below
        groups, _, channels, taps = layer.kernel.shape
        width = channels * (1 if layer.node.operator == "ConvTranspose" else taps)
        parts = next(parts for parts in range(-(-width // _BLOCK), width + 1) if not width % parts)
        self.count, self.sums = 0, np.zeros((2, groups * width))
        """Of the values as they are, and as they are once rounded."""
        self._products = np.zeros((groups * parts, width // parts, width // parts), np.float32)
        self._waiting: list[Array] = []
        self._centred = layer.has_free_bias
        self._origin: Array | None = None

    def add(self, rows: Array) -> None:
        if not len(rows):
            return
        self.count += len(rows)
        rows = rows / np.float32(self.step)
        self.sums += [each.sum(0, np.float64) for each in (rows, np.rint(rows).clip(*self._levels))]
        if self._origin is None:
            # Products about a point near the mean lose little to cancellation.
            self._origin = rows.mean(0) * self._centred
        self._waiting.append(rows - self._origin)
        if sum(map(len, self._waiting)) >= 4 * _BATCH:
            self._flush()

    def _flush(self) -> None:
        if self._waiting:
            rows = np.concatenate(self._waiting)
            blocks = np.ascontiguousarray(rows.reshape(len(rows), len(self._products), -1).transpose(1, 2, 0))
            self._products += blocks @ blocks.swapaxes(1, 2)
            self._waiting = []

    def covariance(self) -> Array:
        """By block. Correlations that few vectors show are partly chance, and so are shrunk."""
        self._flush()
        power, size = self._products / np.float64(self.count), self._products.shape[1]
        floor = _ROUNDING * np.einsum("bii->bi", power).mean(1, keepdims=True) + 1e-30
        if self._centred:
            mean = (self.sums[0] / self.count - self._origin).reshape(len(power), size, 1)
            power -= mean * mean.swapaxes(1, 2)
        diagonal = np.einsum("bii->bi", power)
        diagonal[:] = diagonal.clip(0) * (1 + size / self.count / 4)
        diagonal += _DAMPING * diagonal.mean(1, keepdims=True) + floor
        return np.asarray(power)


def _rows(layer: Layer, values: Array, most: int, rng: np.random.Generator) -> Array:
    """Some of the vectors that meet the weights, as (vectors, channels x taps)."""
    if layer.node.operator == "Conv":
        taps, node = layer.weight.shape[2:], layer.node
        dilations = node.attribute("dilations", [1] * len(taps))
        reaches = [(size - 1) * gap + 1 for size, gap in zip(taps, dilations, strict=True)]
        same = node.attribute("auto_pad", b"").startswith(b"SAME")
        pads = node.attribute("pads") or [reach // 2 * same for reach in reaches] * 2
        if any(pads):
            values = np.pad(values, [(0, 0), (0, 0), *zip(pads[: len(taps)], pads[len(taps) :], strict=True)])
        windows: Any = sliding_window_view(values, reaches, tuple(range(2, values.ndim)))
        steps = (*node.attribute("strides", [1] * len(taps)), *dilations)
        values = np.moveaxis(windows[(..., *(slice(None, None, step) for step in steps))], 1, len(taps) + 1)
        places = values.shape[: len(taps) + 1]
    else:
        values = np.moveaxis(np.atleast_2d(values), layer.channel_axis or -1, -1)
        places = values.shape[:-1]
    total = int(np.prod(places))
    picked = values[np.unravel_index(np.sort(rng.choice(total, min(most, total), replace=False)), places)]
    return picked.reshape(len(picked), int(np.prod(picked.shape[1:])))


def _rounded(kernel: Array, scales: Array, power: Array, limit: int) -> Array:
    groups, outputs = kernel.shape[:2]
    blocks, size = power.shape[:2]
    scales = scales.reshape(groups, outputs, 1, 1)
    # As (blocks, inputs, outputs), in steps, with the strongest inputs first: the rest can make up for those.
    levels = (kernel / scales).reshape(groups, outputs, -1, size).transpose(0, 2, 3, 1).reshape(blocks, size, outputs)
    each, order = np.arange(blocks)[:, None], np.argsort(-np.einsum("bii->bi", power), axis=1, kind="stable")
    levels = levels[each, order]
    # With power = U D U' and U unit upper triangular, input j makes up for the sum over i < j of U[i, j] * error[i].
    backwards = order[:, ::-1]
    factor = np.linalg.cholesky(power[each[..., None], backwards[:, :, None], backwards[:, None, :]])[:, ::-1, ::-1]
    shares = np.ascontiguousarray((factor / np.einsum("bii->bi", factor)[:, None]).swapaxes(1, 2), np.float32)
    errors = np.zeros_like(levels)
    for start in range(0, size, _BATCH):
        owed = shares[:, start : start + _BATCH, :start] @ errors[:, :start]
        for at in range(start, min(start + _BATCH, size)):
            own = owed[:, at - start] + (shares[:, at : at + 1, start:at] @ errors[:, start:at])[:, 0]
            chosen = np.rint(levels[:, at] + own).clip(-limit, limit)
            errors[:, at], levels[:, at] = levels[:, at] - chosen, chosen
    levels = levels[each, np.argsort(order, axis=1)]
    return np.asarray(levels.reshape(groups, -1, size, outputs).transpose(0, 3, 1, 2).reshape(kernel.shape) * scales)
