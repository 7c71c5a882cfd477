"""Tensors that are a function of one value of another, such as the steps of an activation function.

Exporters spell such functions in many ways, so none is recognized. Each is evaluated on its input's histogram.
"""

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import reduce
from typing import Any

import numpy as np

from calib.core.histogram import Floats
from calib.exec.graph.nodes import Node
from calib.quant.graph.model import ModelGraph
from calib.quant.graph.observed import Observed

_CELLS = 32
_erf = np.vectorize(math.erf, otypes=[float])


def _sigmoid(x: Floats) -> Any:
    return np.exp(-np.logaddexp(0, -x))


def _gelu(x: Floats) -> Any:
    return x * (1 + _erf(x / math.sqrt(2))) / 2


def _elu(x: Floats, alpha: float) -> Any:
    return np.where(x > 0, x, alpha * np.expm1(x))


def _clip(attribute: Callable[[str, float], float], x: Floats, low: Any = None, high: Any = None) -> Any:
    return np.clip(
        x, attribute("min", -np.inf) if low is None else low, attribute("max", np.inf) if high is None else high
    )


_PLAIN: dict[str, Callable[..., Any]] = {
    "Add": np.add,
    "Sub": np.subtract,
    "Mul": np.multiply,
    "Div": np.divide,
    "Pow": np.power,
    "Neg": np.negative,
    "Abs": np.abs,
    "Reciprocal": np.reciprocal,
    "Sqrt": np.sqrt,
    "Exp": np.exp,
    "Log": np.log,
    "Sin": np.sin,
    "Cos": np.cos,
    "Tan": np.tan,
    "Asin": np.arcsin,
    "Acos": np.arccos,
    "Atan": np.arctan,
    "Sinh": np.sinh,
    "Cosh": np.cosh,
    "Tanh": np.tanh,
    "Asinh": np.arcsinh,
    "Acosh": np.arccosh,
    "Atanh": np.arctanh,
    "Erf": _erf,
    "Sigmoid": _sigmoid,
    "Identity": np.positive,
    "Cast": np.positive,
    **dict.fromkeys(("Gelu", "com.microsoft.Gelu"), _gelu),
    "Min": lambda *values: reduce(np.minimum, values),
    "Max": lambda *values: reduce(np.maximum, values),
    "Relu": lambda x: np.maximum(x, 0),
    "PRelu": lambda x, slope: np.where(x > 0, x, slope * x),
    "HardSwish": lambda x: x * np.clip(x / 6 + 0.5, 0, 1),
    "Softplus": lambda x: np.logaddexp(0, x),
    "Softsign": lambda x: x / (1 + np.abs(x)),
    "Mish": lambda x: x * np.tanh(np.logaddexp(0, x)),
}
_WITH_ATTRIBUTES: dict[str, Callable[..., Any]] = {
    "Clip": _clip,
    "LeakyRelu": lambda get, x: np.where(x > 0, x, get("alpha", 0.01) * x),
    "HardSigmoid": lambda get, x: np.clip(get("alpha", 0.2) * x + get("beta", 0.5), 0, 1),
    "Elu": lambda get, x: _elu(x, get("alpha", 1.0)),
    "Selu": lambda get, x: get("gamma", 1.0507) * _elu(x, get("alpha", 1.6733)),
    "Celu": lambda get, x: get("alpha", 1.0) * _elu(x / get("alpha", 1.0), 1.0),
    "Swish": lambda get, x: x * _sigmoid(get("alpha", 1.0) * x),
    "com.microsoft.QuickGelu": lambda get, x: x * _sigmoid(get("alpha", 1.702) * x),
}


def apply(node: Node, operands: list[Any]) -> Floats:
    """An elementwise operation, in NumPy."""
    with np.errstate(all="ignore"):
        if node.operator in _PLAIN:
            return np.asarray(_PLAIN[node.operator](*operands))
        return np.asarray(_WITH_ATTRIBUTES[node.operator](node.attribute, *operands))


@dataclass(frozen=True)
class Curve:
    """A tensor as a function of `root`."""

    root: str
    values: Floats
    """(2, points): at each value of the root's distribution, and a nudge above it."""


def nudged(points: Floats) -> Floats:
    """(2, points): each value, and one a little above it, from which a slope can be had."""
    return np.array([points, points + 1e-5 * np.abs(points) + 1e-9 * (np.abs(points).max() or 1)])


def slope(results: Floats, operand: Floats) -> Floats:
    """From two arrays like those of `nudged`. It is zero where the function has no value."""
    with np.errstate(all="ignore"):
        slopes = (results[1] - results[0]) / (operand[1] - operand[0])
    return np.asarray(np.nan_to_num(slopes, nan=0.0).clip(-1e30, 1e30))


def trace(graph: ModelGraph, observed: Mapping[str, Observed]) -> dict[str, Curve]:
    """For each tensor that elementwise operations with scalar constants make from a single other one."""
    curves: dict[str, Curve] = {}
    for node in graph.nodes():
        if node.operator not in _PLAIN and node.operator not in _WITH_ATTRIBUTES:
            continue
        computed = graph.computed(node)
        roots = {curves[name].root if name in curves else name for name in computed}
        scalars = all(graph.constants[name].size == 1 for name in node.inputs if name in graph.constants)
        if scalars and len(roots) == 1 and (root := roots.pop()) in observed and node.outputs[0] in observed:
            curves[node.outputs[0]] = Curve(root, apply(node, operands(graph, node, curves, observed[root])))
    return curves


def operands(graph: ModelGraph, node: Node, curves: Mapping[str, Curve], root: Observed) -> list[Any]:
    """The values of an operation's inputs, over the distribution of the tensor that they all come from."""

    def values(name: str) -> Any:
        if name in graph.constants:
            return float(graph.constants[name].load().item())
        return curves[name].values if name in curves else nudged(root.distribution[0]) if name else None

    return [values(name) for name in node.inputs]


def channel_means(tensor: Observed) -> Callable[[Floats], Floats]:
    """What turns functions, given at the tensor's values, into their (functions, channels) means over each channel.

    The histogram says how often each value comes, but not in which channel. So each part of it is dealt out between
    the channels whose extremes reach it, by how likely their means and variances make it.
    """
    points, shares = tensor.distribution
    channels = tensor.channels
    if len(channels) == 1:
        return lambda functions: (functions @ shares)[:, None]
    even = np.searchsorted(points, np.linspace(points[0], points[-1], _CELLS, endpoint=False))
    likely = np.searchsorted(np.cumsum(shares), np.arange(_CELLS) / _CELLS)
    starts = np.unique(np.concatenate([even, likely]).clip(0, len(points) - 1))
    edges = np.append(points[starts], points[-1])
    widths = np.diff(edges).clip(1e-6 * (points[-1] - points[0]) + 1e-30)
    distances = np.abs((edges[:-1] + edges[1:]) / 2 - channels.mean[:, None]) - widths / 2
    spreads = np.sqrt(channels.variance)[:, None] + widths / 2
    likelihood = widths / spreads * (np.exp(-1.5 * distances.clip(0) / spreads) + 1e-9)
    likelihood *= ((channels.high[:, None] >= edges[:-1] - widths / 2) & (channels.low[:, None] <= edges[1:])) + 1e-9
    masses = np.add.reduceat(shares, starts)
    # Make both sides agree: the cells with the histogram, and each channel with its equal share of the values.
    for _ in range(3):
        likelihood /= likelihood.sum(1, keepdims=True)
        likelihood *= masses / likelihood.sum(0)
    likelihood /= likelihood.sum(1, keepdims=True)
    return lambda functions: np.asarray(np.add.reduceat(functions * shares, starts, axis=1) / masses @ likelihood.T)
