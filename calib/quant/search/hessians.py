"""The mean and the covariance of the vectors that meet each layer's weights."""

from typing import Any

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from calib.core.encoding import Array, Encoding
from calib.quant.graph.layers import Layer
from calib.quant.plan import QuantPlan
from calib.quant.weights import error_diffusion

ROWS = 8192
"""About this many of a layer's input vectors are drawn from all the samples."""
BLOCK = 1600
"""Correlations are kept only within blocks of so many inputs, which bounds time and memory."""
_CONVOLUTION_SAVING = 2
"""A convolution gets so many times fewer of both. On ResNet-50 that halves the time, and loses nothing."""
_CONVOLUTION_PRIOR = 0.2
"""The vectors of one picture are much alike, so a convolution leans this much more on what is assumed without data."""
_WAITING = 512
"""Vectors are collected until there are so many, since one large matrix product is faster than many small ones."""
_STRIP = 192
"""Products are summed in strips of so many rows, which stay in the cache."""
_DAMPING = 0.01
"""The share of its mean that is added to the diagonal, as in GPTQ, to keep the matrix well conditioned."""
_ROUNDING = 1e-3
"""Covers the error of the products, which is all that is left of them where the input is constant."""


class Hessian:
    """Sums over the vectors that meet one layer's weights."""

    def __init__(self, plan: QuantPlan, layer: Layer, samples: int) -> None:
        self._layer, self._rows = layer, -(-ROWS // _saving(layer) // samples)
        integer = plan.layers[layer].mode == "integer" and not plan.input_encoding(layer).dynamic
        self._encoding: Encoding | None = plan.input_encoding(layer) if integer else None
        self._blocks, self._size = _blocks(layer)
        self.count, self._sums = 0, np.zeros((2, self._blocks * self._size))
        self._products = np.zeros((self._blocks, self._size, self._size), np.float32)
        self._waiting: list[Array] = []
        self._origin: Array | None = None
        self._rng = np.random.default_rng(0)

    @property
    def means(self) -> Array:
        """(2, inputs and taps): of the values as they are, and as they are once rounded."""
        return self._sums / self.count

    @property
    def is_finite(self) -> bool:
        """Whether the vectors and their products were."""
        return bool(np.isfinite(self._sums).all() and np.isfinite(np.einsum("bii->bi", self._products)).all())

    def add(self, values: Array) -> None:
        """Count one value of the layer's input."""
        layer = self._layer
        rows = _vectors(layer, values, self._rows, self._rng).astype(np.float32, copy=False)
        if not len(rows):
            return
        self.count += len(rows)
        self._sums += [
            each.sum(0, np.float64) for each in (rows, self._encoding.round(rows) if self._encoding else rows)
        ]
        if self._origin is None:
            # Products about a point near the mean lose little to cancellation.
            self._origin = rows.mean(0) * layer.has_free_bias
        self._waiting.append(rows - self._origin)
        if sum(map(len, self._waiting)) >= _WAITING:
            self.flush()

    def matrix(self) -> Array:
        """(blocks, size, size). A bias will take up the mean error, so with one this is the covariance."""
        assert not self._waiting, "flush comes first"
        power = self._products / np.float64(self.count)
        for start in range(_STRIP, self._size, _STRIP):
            power[:, :start, start : start + _STRIP] = power[:, start : start + _STRIP, :start].swapaxes(1, 2)
        floor = _ROUNDING * np.einsum("bii->bi", power).mean(1, keepdims=True) + 1e-30
        if self._layer.has_free_bias:
            mean = (self.means[0] - self._origin).reshape(self._blocks, self._size, 1)
            power -= mean * mean.swapaxes(1, 2)
        # Correlations that few vectors show are partly chance, and so are shrunk.
        diagonal = np.einsum("bii->bi", power)
        variances = diagonal.clip(0)
        diagonal[:] = variances
        chance = self._size / self.count
        extra = variances * (chance + _CONVOLUTION_PRIOR if self._layer.convolves else chance / 4)
        extra += _DAMPING * variances.mean(1, keepdims=True) + floor
        if error_diffusion.applies(self._layer):
            taps = self._layer.taps
            kernels = np.einsum("bitiu->bitu", power.reshape(self._blocks, -1, taps, self._size // taps, taps))
            kernels += extra.reshape(self._blocks, -1, taps).mean(2)[..., None, None] * error_diffusion.correlation(
                self._layer
            )
        else:
            diagonal += extra
        return np.asarray(power)

    def flush(self) -> None:
        """Add the products of the vectors that are waiting. Call it after the last `add`."""
        if self._waiting:
            rows = np.concatenate(self._waiting)
            blocks = rows.reshape(len(rows), self._blocks, -1).transpose(1, 0, 2)
            # The matrix is symmetric, so only its lower triangle is summed.
            for start in range(0, self._size, _STRIP):
                stop = start + _STRIP
                self._products[:, start:stop, :stop] += blocks[..., start:stop].swapaxes(1, 2) @ blocks[..., :stop]
            self._waiting = []


def memory_of(layer: Layer) -> int:
    """The bytes that a layer's `Hessian` takes."""
    blocks, size = _blocks(layer)
    return 4 * blocks * size * (size + _WAITING)


def _saving(layer: Layer) -> int:
    return _CONVOLUTION_SAVING if layer.convolves else 1


def _blocks(layer: Layer) -> tuple[int, int]:
    """How many equal blocks a layer's inputs and taps are cut into, and their size."""
    groups = layer.axes.groups
    channels = layer.inputs // groups
    width = channels * (layer.taps if layer.node.operator == "Conv" else 1)
    whole = channels if error_diffusion.applies(layer) else width  # A kernel's taps stay together.
    parts = next((parts for parts in range(-(-width * _saving(layer) // BLOCK), whole) if not whole % parts), whole)
    return groups * parts, width // parts


def _vectors(layer: Layer, values: Array, most: int, rng: np.random.Generator) -> Array:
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
        values = np.moveaxis(values, layer.input_axis, -1) if values.ndim > 1 else values[None]
        places = values.shape[:-1]
    total = int(np.prod(places))
    picked = values[np.unravel_index(np.sort(rng.choice(total, min(most, total), replace=False)), places)]
    return picked.reshape(len(picked), int(np.prod(picked.shape[1:])))
