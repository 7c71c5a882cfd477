"""The operators whose statistics follow exactly from those of their inputs, so that they need no tap."""

import math
from collections.abc import Callable
from typing import NamedTuple

import numpy as np
from onnx import numpy_helper

from calib.exec.graph import elements, operators
from calib.exec.graph.inference import Types
from calib.exec.graph.nodes import Graph, Index, Node
from calib.exec.plan import channels as channel_axes
from calib.exec.plan.channels import ChannelAxis
from calib.exec.plan.layout import LAST_AXIS, TapChannels

MAX_VIEWS = 16
MAX_MOVES = 16


class View(NamedTuple):
    """Some of a value's elements: all those of a tapped value, clamped to [low, high]."""

    tap: str
    low: float = -math.inf
    high: float = math.inf
    moves: tuple[tuple[Node, int], ...] = ()
    """The nodes that rearrange the elements on their way from the tap, each with the input by which they enter."""
    channels: TapChannels | None = None


class Shortcut(NamedTuple):
    """What an operator does to the elements of `inputs`."""

    inputs: list[str]
    rearranges: bool = False
    low: float = -math.inf
    high: float = math.inf


def _cast(node: Node, index: Index, types: Types) -> Shortcut | None:
    same = elements.element(types[node.inputs[0]]) == elements.element(types[node.outputs[0]])
    return Shortcut(node.inputs[:1]) if same else None


def _clip(node: Node, index: Index, types: Types) -> Shortcut | None:
    dtype = elements.dtype(elements.element(types[node.outputs[0]]))
    # ONNX Runtime takes a missing bound as the type's greatest finite value, so Inf does not pass.
    largest = float(np.finfo(dtype).max)
    bounds = [node.attribute("min", -largest), node.attribute("max", largest)]
    for side, value in enumerate(node.inputs[1:]):
        if value:
            weight = index.weights.get(value)
            if weight is None or math.prod(weight.dims) != 1 or value in index.main.inputs:
                return None
            bounds[side] = numpy_helper.to_array(weight).item()
    with np.errstate(over="ignore"):
        low, high = np.array(bounds).astype(dtype).tolist()
    return Shortcut(node.inputs[:1], low=low, high=high) if low <= high else None


TABLE: dict[str, Callable[[Node, Index, Types], Shortcut | None]] = {
    "Identity": lambda node, index, types: Shortcut(node.inputs[:1]),
    "Dropout": lambda node, index, types: None if node.random else Shortcut(node.inputs[:1]),
    "Cast": _cast,
    **dict.fromkeys(
        operators.RESHAPING | operators.PERMUTING, lambda node, index, types: Shortcut(node.inputs[:1], rearranges=True)
    ),
    "Concat": lambda node, index, types: Shortcut(node.inputs, rearranges=True),
    "Relu": lambda node, index, types: Shortcut(node.inputs[:1], low=0.0),
    "Clip": _clip,
}


def derive(index: Index, types: Types, axes: dict[str, ChannelAxis], homes: dict[str, Graph]) -> dict[str, list[View]]:
    """The views that make up each value that needs no tap. `homes` gives the graph of each value that may take part."""
    derived: dict[str, list[View]] = {}
    for node in index.main.walk():
        value = node.outputs[0] if node.operator in TABLE else ""
        if value not in homes or types[value].tensor_type.elem_type not in elements.NATIVE_FLOATS:
            continue
        shortcut = TABLE[node.operator](node, index, types)
        # A value from an outer graph is seen once, however often this one runs.
        if shortcut is None or any(homes.get(source) is not homes[value] for source in shortcut.inputs):
            continue
        views = [
            _after(shortcut, view, node, position)
            for position, source in enumerate(shortcut.inputs)
            for view in derived.get(source, [View(source)])
        ]
        if len(views) > MAX_VIEWS or any(len(view.moves) > MAX_MOVES for view in views):
            continue
        if value in axes:
            views = [view._replace(channels=_traced(axes[value], view, axes, types)) for view in views]
        if value not in axes or all(view.channels for view in views):
            derived[value] = views
    return derived


def _after(shortcut: Shortcut, view: View, node: Node, position: int) -> View:
    low, high = (min(max(bound, shortcut.low), shortcut.high) for bound in (view.low, view.high))
    return View(view.tap, low, high, (*view.moves, (node, position)) if shortcut.rearranges else view.moves)


def _traced(channels: ChannelAxis, view: View, axes: dict[str, ChannelAxis], types: Types) -> TapChannels | None:
    """Follow a value's channels back to a view's tap. None if no axis of the tap is certain to hold them."""
    first = 0
    for done, (node, position) in enumerate(reversed(view.moves)):
        before, after = (elements.shape(types[value]) for value in (node.inputs[position], node.outputs[0]))
        traced: ChannelAxis | None = None
        if node.operator in operators.RESHAPING:
            # Nothing checks the value's own shape as it runs, so its number of channels has to be certain.
            if not channels.layer_input and channel_axes.length(node.outputs[0], channels, {}, types) != channels.size:
                return None
            earlier = view.moves[: len(view.moves) - done]
            if channels.from_end == -1 and all(move.operator in operators.RESHAPING for move, _ in earlier):
                return TapChannels(LAST_AXIS, channels.size, first)
            traced = channel_axes.reshaped(channels, after, before)
        elif node.operator == "Transpose":
            traced = channel_axes.transposed(channels, node, forwards=False)
        elif node.operator == "Concat":
            joins_channels = channels.is_axis(node.attribute("axis"))
            sizes = [channel_axes.length(value, channels, axes, types) for value in node.inputs]
            if joins_channels is False:
                traced = channels
            elif joins_channels and all(sizes) and sum(sizes) == channels.size:
                traced = ChannelAxis(channels.axis, sizes[position], channels.rank)
                first += sum(sizes[:position])
        if traced is None:
            return None
        channels = traced
    return TapChannels(channels.axis, channels.size, first)


def bypass_copies(index: Index, derived: dict[str, list[View]]) -> None:
    """Let nodes read past an Identity that needs no tap. ONNX Runtime would copy for it, as its input is an output."""
    graphs = [index.main, *(body for node in index.main.walk() for body in node.bodies.values())]
    for graph in graphs:
        sources: dict[str, str] = {}
        for node in graph.nodes:
            node.inputs = [sources.get(value, value) for value in node.inputs]
            if node.operator == "Identity" and node.outputs[0] in derived:
                sources[node.outputs[0]] = node.inputs[0]
