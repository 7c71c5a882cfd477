"""Summarize each tensor on a synthetic input, so that a model can later be recognized by its values.

The input depends on nothing but the types and shapes that the model declares, so no user's sample shows in a dump.
"""

import math
from collections.abc import Iterator, Sequence
from contextlib import suppress
from functools import partial
from typing import Any

import numpy as np
from numpy.typing import NDArray

from calib.core.dataset import Feed, InputSpec
from calib.core.errors import CalibError
from calib.core.histogram import Floats
from calib.exec.graph import kv_cache, lineage
from calib.exec.plan.analysis import Analysis
from calib.exec.plan.schedule import Taps
from calib.exec.run.execution_plan import ExecutionPlan
from calib.exec.run.program import Program, tapped_arrays
from calib.exec.stats.compiling import compiled

COLUMNS = COUNT, MIN, MAX, MEAN, RMS, WEIGHTS, KERNEL = range(7)
"""Five of the finite values, and two hashes from `exec.lineage`."""
SIZES = (96, 256, 224, 1, 4096)
"""Tried in turn for the open axes, until the model runs."""
MAX_ELEMENTS = 1 << 22
"""A size that would grow an input past this is not tried."""
MAX_BODIES = 4096
"""A loop need never end on made-up data, so a run is given up after so many bodies."""
FEW = 8
"""An integer input of up to so many elements is likely a length, a count or a shape, for which 0 would not do."""

_Part = tuple[int, float, float, float, float]
"""The count, min, max, sum and sum of squares of some finite values."""


def summarize(plan: ExecutionPlan) -> Floats:
    """`Dump.probe` for a plan's models, worked out once. Each runs alone, and past no hook."""
    if plan.probe is None:
        plan.probe = np.concatenate([_summarize_model(plan, model) for model in range(len(plan.analyses))])
    return plan.probe


def _summarize_model(plan: ExecutionPlan, model: int) -> Floats:
    """A row for each of one model's tensors. Its values are NaN if it is a constant, or if no input reached it."""
    analysis = plan.analyses[model]
    rows = np.full((len(analysis.tensors), len(COLUMNS)), np.nan)
    for column, hashes in zip((WEIGHTS, KERNEL), lineage.hashes(analysis.index), strict=True):
        rows[:, column] = [hashes.get(value, 0) for value in analysis.values]
    if any(node.random for node in analysis.index.main.walk()):
        return rows
    for feed in feeds([spec for spec in plan.inputs(model) if spec.required]):
        # Made-up data can break a model in any way, and that must not cost a finished recording.
        with suppress(Exception), np.errstate(all="ignore"):
            observer = _Summing(analysis)
            plan.run(model, feed, observer)
            for row, parts in observer.parts.items():
                counts, lows, highs, sums, squares = zip(*parts, strict=True)
                count = sum(counts)
                rows[row, :WEIGHTS] = count, min(lows), max(highs), sum(sums) / count, math.sqrt(sum(squares) / count)
            break
    return rows


class _Summing:
    """Its sums ignore the order of elements, so a tensor that a shortcut spares needs no tap."""

    explores = True

    def __init__(self, analysis: Analysis) -> None:
        self.parts: dict[int, list[_Part]] = {}
        self._bodies = 0
        self._views: dict[int, dict[tuple[float, float], list[int]]] = {}
        for row, layout in enumerate(analysis.layouts):
            for tap, low, high, _ in layout.views:
                self._views.setdefault(tap, {}).setdefault((low, high), []).append(row)

    def enter(self, program: Program) -> None:
        self._bodies += 1
        if self._bodies > MAX_BODIES:
            raise CalibError("the synthetic input keeps a loop going")

    def observe(self, taps: Taps, values: Sequence[Any]) -> None:
        for position, array in tapped_arrays(taps, values):
            flat = array.reshape(-1).astype(np.promote_types(array.dtype, np.float32), copy=False)
            extremes = _extremes(flat)
            for (low, high), rows in self._views[taps.numbers[position]].items():
                if part := _part(flat, extremes, low, high):
                    for row in rows:
                        self.parts.setdefault(row, []).append(part)


def _extremes(values: NDArray[Any]) -> tuple[float, float]:
    return (float(np.minimum.reduce(values)), float(np.maximum.reduce(values))) if len(values) else (math.nan, math.nan)


def _part(values: NDArray[Any], extremes: tuple[float, float], low: float, high: float) -> _Part | None:
    """Of the values as they are when clamped to [low, high]."""
    if not all(map(math.isfinite, extremes)):
        values = values.clip(low, high)
        values = values[np.isfinite(values)]
        extremes = _extremes(values)
    if not len(values):
        return None
    least, greatest = (min(max(extreme, low), high) for extreme in extremes)
    total, squares = _sums(values, least, greatest)
    return len(values), least, greatest, total, squares


@partial(compiled, fastmath={"reassoc", "nnan", "nsz"})
def _sums(values: NDArray[Any], low: float, high: float) -> tuple[float, float]:
    total = squares = 0.0
    for i in range(len(values)):
        value: Any = np.float64(values[i])
        value = low if value < low else value
        value = high if value > high else value
        total += value
        squares += value * value
    return total, squares


def feeds(specs: list[InputSpec]) -> Iterator[Feed]:
    """Made-up inputs in several sizes, to be tried until the model takes one."""
    if any(spec.kind != "tensor" or spec.dtype == object for spec in specs):
        return
    declared = [(None, None) if spec.shape is None else spec.shape for spec in specs]
    batches = {shape[0] for shape in declared if len(shape) > 1} - {None}

    def shapes(size: int) -> tuple[tuple[int, ...], ...]:
        def length(dim: int | str | None, leads: bool) -> int:
            if isinstance(dim, int):
                return dim
            # A key/value cache starts with no past; the mask over it has an axis such as "past + 1".
            return 0 if kv_cache.is_past_length(dim) else 1 if leads or dim in batches else size

        return tuple(tuple(length(dim, not i and len(dims) > 1) for i, dim in enumerate(dims)) for dims in declared)

    limit = max([MAX_ELEMENTS, *map(math.prod, shapes(1))])
    for each in dict.fromkeys(map(shapes, SIZES)):
        if all(math.prod(shape) <= limit for shape in each):
            yield {spec.name: _values(seed, spec, each[seed]) for seed, spec in enumerate(specs)}


def _values(seed: int, spec: InputSpec, shape: tuple[int, ...]) -> NDArray[Any]:
    # NumPy promises the same raw stream in every version, and does not promise that of its distributions.
    draws = np.random.PCG64(seed).random_raw(math.prod(shape)) >> np.uint64(40)
    if spec.dtype.kind in "biu":
        # Only 0 and 1 are valid as tokens, as token types and as a mask alike.
        values = draws & np.uint64(1)
        values[: FEW if len(values) <= FEW else 1] = 1
        return values.astype(spec.dtype).reshape(shape)
    # A lone number is likely a speed or a scale, and one near 0 could make a tensor huge.
    values = draws.astype(np.float32) / (1 << 22) - 2 if len(draws) > 1 else draws.astype(np.float32) / (1 << 24) + 1
    return values.astype(spec.dtype).reshape(shape)
