"""Gather, from the float model's run, the mean and the covariance of the vectors that meet each layer's weights."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from calib.core.encoding import Array, Encoding
from calib.core.keys import Key
from calib.core.wiring import Wiring
from calib.exec.run.executor import Executor, Settings
from calib.quant.graph.constant import along
from calib.quant.graph.layers import Layer
from calib.quant.plan import QuantPlan
from calib.quant.search.samples import KeptSample
from calib.quant.search.trial import Bench

ROWS = 8192
"""About this many of a layer's input vectors are drawn from all the samples."""
BLOCK = 1600
"""Correlations are kept only within blocks of so many inputs, which bounds time and memory."""
_WAITING = 512
_DAMPING = 0.01
_ROUNDING = 1e-3
"""Covers the error of the products, which is all that is left of them where the input is constant."""


class Hessian:
    """Sums over the vectors that meet one layer's weights."""

    def __init__(self, plan: QuantPlan, layer: Layer, rows: int) -> None:
        self._layer, self._observed, self._rows = layer, plan.profiles[layer.input].observed, rows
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
        self._flush()
        return bool(np.isfinite(self._sums).all() and np.isfinite(np.einsum("bii->bi", self._products)).all())

    def add(self, values: Array) -> None:
        """Count one value of the recorded tensor."""
        layer, observed = self._layer, self._observed
        if observed.is_mapped:
            shift, scale = (
                along(np.atleast_1d(v), layer.input_axis, -layer.input_axis) for v in (observed.shift, observed.scale)
            )
            values = (values - shift) / scale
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
            self._flush()

    def matrix(self) -> Array:
        """(blocks, size, size). A bias will take up the mean error, so with one this is the covariance."""
        self._flush()
        power = self._products / np.float64(self.count)
        floor = _ROUNDING * np.einsum("bii->bi", power).mean(1, keepdims=True) + 1e-30
        if self._layer.has_free_bias:
            mean = (self.means[0] - self._origin).reshape(self._blocks, self._size, 1)
            power -= mean * mean.swapaxes(1, 2)
        # Correlations that few vectors show are partly chance, and so are shrunk.
        diagonal = np.einsum("bii->bi", power)
        diagonal[:] = diagonal.clip(0) * (1 + self._size / self.count / 4)
        diagonal += _DAMPING * diagonal.mean(1, keepdims=True) + floor
        return np.asarray(power)

    def _flush(self) -> None:
        if self._waiting:
            rows = np.concatenate(self._waiting)
            blocks = rows.reshape(len(rows), self._blocks, -1).transpose(1, 0, 2)
            self._products += blocks.swapaxes(1, 2) @ blocks
            self._waiting = []


def gather(
    plan: QuantPlan, groups: Sequence[list[Layer]], bench: Bench, samples: Sequence[KeptSample]
) -> Iterator[tuple[list[Layer], list[Hessian]]]:
    """Each group of layers with their sums. The model is run again whenever those would outgrow the memory."""
    batch: list[list[Layer]] = []
    size = 0
    for position, group in enumerate(groups, 1):
        batch.append(group)
        size += sum(4 * blocks * width * (width + _WAITING) for blocks, width in map(_blocks, group))
        if size > bench.memory // 4 or position == len(groups):
            yield from _gather(plan, batch, bench, samples)
            batch, size = [], 0


def _gather(
    plan: QuantPlan, groups: Sequence[list[Layer]], bench: Bench, samples: Sequence[KeptSample]
) -> Iterator[tuple[list[Layer], list[Hessian]]]:
    entries = {entry.value: entry for entry in reversed(bench.index.entries) if not entry.skipped}
    hook, shared, sums = _Hook(), dict[tuple[object, ...], Hessian](), {}
    for layer in (layer for group in groups for layer in group):
        # The query, key and value of an attention read the same vectors.
        view = (layer.input, layer.input_axis, layer.has_free_bias, plan.layers[layer].mode, layer.convolves and layer)
        if view not in shared:
            shared[view] = Hessian(plan, layer, -(-ROWS // len(samples)))
            entry = entries[plan.profiles[layer.input].observed.source]
            hook.names.add(entry.name)
            hook.sums.setdefault(entry.key, []).append(shared[view])
        sums[layer] = shared[view]
    state, runtime = bench.state, bench.runtime
    settings = Settings(True, bench.memory // 4, None, runtime.custom_ops, state.carry, state.fixed)
    executor = Executor(Wiring([bench.index.model.path]), replace(settings, only=hook.names), [hook]).suited(1)
    for _ in executor.run_all(each.feed for each in samples):
        pass
    del hook, shared, executor
    for group in groups:
        yield group, [sums.pop(layer) for layer in group]


class _Hook:
    def __init__(self) -> None:
        self.names: set[str] = set()
        self.sums: dict[Key, list[Hessian]] = {}

    def begin_sample(self, index: int) -> None:
        pass

    def tensor(self, key: Key, name: str, array: Array) -> None:
        for each in self.sums.get(key, ()):
            each.add(array)

    def end_sample(self, index: int) -> None:
        pass


def _blocks(layer: Layer) -> tuple[int, int]:
    """How many equal blocks a layer's inputs and taps are cut into, and their size."""
    groups = layer.axes.groups
    width = layer.inputs // groups * (layer.taps if layer.node.operator == "Conv" else 1)
    parts = next(parts for parts in range(-(-width // BLOCK), width + 1) if not width % parts)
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
