"""The table of range methods."""

from collections.abc import Callable, Mapping
from numbers import Integral, Real
from typing import Any, NamedTuple

import numpy as np

from calib.core.dump import Tensor
from calib.core.errors import CalibError
from calib.core.ranges import entropy, mse
from calib.core.ranges.grid import Grid, Range
from calib.core.ranges.masks import RealValues, reach, real_values
from calib.core.ranges.spread import Spread


class Method(NamedTuple):
    """`find(values, extremes, grid, **parameters)` gives the range of a tensor that has real values."""

    find: Callable[..., Range]
    summary: str
    needs_histogram: bool = False
    defaults: Mapping[str, Any] = {}
    """Its parameters."""


def _minmax(values: RealValues, extremes: Range, grid: Grid) -> Range:
    return extremes


def _percentile(values: RealValues, extremes: Range, grid: Grid, percentile: Range) -> Range:
    ends = {0.0: extremes[0], 100.0: extremes[1]}
    found = [ends[p] if p in ends else values.histogram.quantile(p / 100) for p in percentile]
    low, high = (min(max(value, extremes[0]), extremes[1]) for value in found)
    return low, high


def _entropy(values: RealValues, extremes: Range, grid: Grid) -> Range:
    return entropy.search(Spread(values.histogram, *extremes), grid)


def _mse(values: RealValues, extremes: Range, grid: Grid) -> Range:
    return mse.search(Spread(values.histogram, *extremes), grid)


def _mean(values: RealValues, extremes: Range, grid: Grid) -> Range:
    low, high = (values.per_sample / len(values.per_sample)).sum(axis=0).clip(*extremes).tolist()
    return low, high


def _sample_percentile(values: RealValues, extremes: Range, grid: Grid, percentile: Range) -> Range:
    low, high = (float(np.percentile(side, p)) for side, p in zip(values.per_sample.T, percentile, strict=True))
    return low, high


def _moving_average(
    values: RealValues, extremes: Range, grid: Grid, average_batch: int, average_constant: float
) -> Range:
    minima, maxima = values.per_sample.T
    starts = np.arange(0, len(minima), min(average_batch, len(minima)))
    # The recurrence, unrolled: the first batch starts the average, and each later one enters with the constant.
    weights = (1 - average_constant) ** np.arange(len(starts), dtype=float)[::-1]
    weights[1:] *= average_constant
    batches = np.stack([np.minimum.reduceat(minima, starts), np.maximum.reduceat(maxima, starts)])
    low, high = (batches * weights).sum(axis=1).clip(*extremes).tolist()
    return low, high


METHODS = {
    "minmax": Method(_minmax, "the least and the greatest value"),
    "percentile": Method(_percentile, "percentiles of all elements", True, {"percentile": 99.99}),
    "entropy": Method(_entropy, "the least Kullback-Leibler divergence", True),
    "mse": Method(_mse, "the least mean squared error", True),
    "mean": Method(_mean, "the means of the samples' minima and maxima"),
    "sample-percentile": Method(_sample_percentile, "percentiles of the samples' extremes", False, {"percentile": 99}),
    "moving-average": Method(
        _moving_average, "a moving average of batches' extremes", False, {"average_batch": 16, "average_constant": 0.1}
    ),
}


def _percentiles(value: Any) -> Range:
    pair: Any = (100 - float(value), value) if isinstance(value, Real) else value
    if not (isinstance(pair, tuple | list) and len(pair) == 2 and all(isinstance(p, Real) for p in pair)):
        raise CalibError(f"percentile takes a number or a pair of numbers, not {value!r}")
    if not 0 <= pair[0] < pair[1] <= 100:
        raise CalibError(f"percentile takes a number above 50 and up to 100, or a pair such as 1,99; not {value!r}")
    return float(pair[0]), float(pair[1])


def _batch(value: Any) -> int:
    if not isinstance(value, Integral) or value < 1:
        raise CalibError(f"the moving average's batch must be a whole number from 1 up, not {value!r}")
    return int(value)


def _constant(value: Any) -> float:
    if not isinstance(value, Real) or not 0 < float(value) <= 1:
        raise CalibError(f"the moving average's constant must be above 0 and up to 1, not {value!r}")
    return float(value)


_PARAMETERS: dict[str, Callable[[Any], Any]] = {
    "percentile": _percentiles,
    "average_batch": _batch,
    "average_constant": _constant,
}


def look_up(method: str) -> Method:
    """A method by its name."""
    if not isinstance(method, str) or method not in METHODS:
        raise CalibError(f"there is no range method {method!r}; choose from {', '.join(METHODS)}")
    return METHODS[method]


def arguments(method: str, parameters: Mapping[str, Any]) -> dict[str, Any]:
    """All of a method's parameters, checked."""
    defaults = look_up(method).defaults
    for name in parameters:
        if name not in _PARAMETERS:
            known = ", ".join(["bits", "symmetric", "power_of_two", *_PARAMETERS])
            raise CalibError(f"there is no range option {name!r}; the options are {known}")
        if name not in defaults:
            takers = " or ".join(other for other in METHODS if name in METHODS[other].defaults)
            raise CalibError(f"the method {method} takes no {name.replace('_', ' ')}: choose the method {takers}")
    return {name: _PARAMETERS[name](value) for name, value in {**defaults, **parameters}.items()}


def find(tensor: Tensor, method: str, grid: Grid, checked: Mapping[str, Any]) -> Range | None:
    """A tensor's range, or None if it never held a value. `checked` comes from `arguments`."""
    if METHODS[method].needs_histogram and tensor.dump.minmax_only:
        others = ", ".join(name for name, other in METHODS.items() if not other.needs_histogram)
        raise CalibError(
            f"the method {method} needs histograms, and the dump holds only min and max: "
            f"record without --minmax-only, or choose from {others}"
        )
    values = real_values(tensor)
    if values.min is None or values.max is None:
        return grid.fit(*reach(values, (0.0, 0.0))) if values.fill else None
    return grid.fit(*reach(values, METHODS[method].find(values, (values.min, values.max), grid, **checked)))


def choose(
    tensor: Tensor,
    method: str = "minmax",
    *,
    bits: int = 8,
    symmetric: bool = False,
    power_of_two: bool = False,
    **parameters: Any,
) -> Range:
    """A tensor's (low, high). It need not hold zero: a quantizer widens it to that. A mask's fill never sets it."""
    found = find(tensor, method, Grid(bits, symmetric, power_of_two), arguments(method, parameters))
    if found is None:
        raise CalibError(f"{tensor.name!r} never held a finite value, so it has no range")
    return found


def squared_error(tensor: Tensor, low: float, high: float, bits: int = 8) -> float:
    """The mean squared error of quantizing a tensor's real values to a range, from its histogram; 0 if it has none."""
    values, grid = real_values(tensor), Grid(bits)
    if values.min is None or values.max is None:
        return 0.0
    scale, below = grid.encode(low, high)
    loss = mse.Loss(Spread(values.histogram, values.min, values.max))
    return float(loss(np.array([-below * scale]), np.array([(grid.steps - below) * scale]), grid.steps)[0])
