"""The operators whose statistics follow exactly from those of their inputs, so that they need no tap."""

import math
from collections.abc import Callable
from typing import NamedTuple

import numpy as np
from onnx import numpy_helper

from calib.exec.graph import elements
from calib.exec.graph.inference import Types
from calib.exec.graph.nodes import Graph, Index, Node
from calib.exec.plan.channels import Channels

MAX_VIEWS = 16
SAME_SHAPE, SAME_ORDER, SHUFFLED = range(3)


class View(NamedTuple):
    """Some of a value's elements: all those of a tapped value, clamped to [low, high]."""

    tap: str
    low: float = -math.inf
    high: float = math.inf
    arrangement: int = SAME_SHAPE


class Step(NamedTuple):
    """What an operator does to the elements of `inputs`."""

    inputs: list[str]
    arrangement: int = SAME_SHAPE
    low: float = -math.inf
    high: float = math.inf


def _moves(arrangement: int) -> Callable[[Node, Index, Types], Step]:
    return lambda node, index, types: Step(node.inputs[:1], arrangement)


def _cast(node: Node, index: Index, types: Types) -> Step | None:
    same = elements.element(types[node.inputs[0]]) == elements.element(types[node.outputs[0]])
    return Step(node.inputs[:1]) if same else None


def _clip(node: Node, index: Index, types: Types) -> Step | None:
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
    return Step(node.inputs[:1], SAME_SHAPE, low, high) if low <= high else None


TABLE: dict[str, Callable[[Node, Index, Types], Step | None]] = {
    "Identity": _moves(SAME_SHAPE),
    "Dropout": lambda node, index, types: None if node.random else Step(node.inputs[:1]),
    "Cast": _cast,
    **dict.fromkeys(("Reshape", "Flatten", "Squeeze", "Unsqueeze"), _moves(SAME_ORDER)),
    **dict.fromkeys(("Transpose", "DepthToSpace", "SpaceToDepth"), _moves(SHUFFLED)),
    "Concat": lambda node, index, types: Step(node.inputs, SHUFFLED),
    "Relu": lambda node, index, types: Step(node.inputs[:1], low=0.0),
    "Clip": _clip,
}


def derive(index: Index, types: Types, channels: dict[str, Channels], homes: dict[str, Graph]) -> dict[str, list[View]]:
    """The views that make up each value that needs no tap. `homes` gives the graph of each value that may take part."""
    derived: dict[str, list[View]] = {}
    for node in index.main.walk():
        value = node.outputs[0] if node.operator in TABLE else ""
        if value not in homes or types[value].tensor_type.elem_type not in elements.NATIVE_FLOATS:
            continue
        step = TABLE[node.operator](node, index, types)
        # A value from an outer graph is seen once, however often this one runs.
        if step is None or any(homes.get(source) is not homes[value] for source in step.inputs):
            continue
        views = [_after(step, view) for source in step.inputs for view in derived.get(source, [View(source)])]
        allowed = SHUFFLED if value not in channels else SAME_ORDER if channels[value].last else SAME_SHAPE
        if len(views) <= MAX_VIEWS and all(view.arrangement <= allowed for view in views):
            derived[value] = views
    return derived


def _after(step: Step, view: View) -> View:
    low, high = (min(max(bound, step.low), step.high) for bound in (view.low, view.high))
    return View(view.tap, low, high, max(view.arrangement, step.arrangement))


def bypass_copies(index: Index, derived: dict[str, list[View]]) -> None:
    """Let nodes read past an Identity that needs no tap. ONNX Runtime would copy for it, as its input is an output."""
    graphs = [index.main, *(body for node in index.main.walk() for body in node.bodies.values())]
    for graph in graphs:
        sources: dict[str, str] = {}
        for node in graph.nodes:
            node.inputs = [sources.get(value, value) for value in node.inputs]
            if node.operator == "Identity" and node.outputs[0] in derived:
                sources[node.outputs[0]] = node.inputs[0]
