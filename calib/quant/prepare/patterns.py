"""For runtimes that round every tensor: make one operation of what exporters spell as several.

Each step of a spelled-out Gelu or LayerNormalization would be rounded, and some steps have no integer kernel.
"""

from collections.abc import Mapping
from typing import Any

import numpy as np

from calib.core.histogram import Floats
from calib.exec.graph.nodes import Node
from calib.quant.graph.constant import channel_vector
from calib.quant.graph.model import OUTSIDE, ModelGraph, operation, replace_attributes
from calib.quant.graph.observed import Observed
from calib.quant.graph.proto import Shapes
from calib.quant.sensitivity import curves

_POINTS = np.concatenate([np.linspace(-12, 12, 97), [-1e4, -100, 100, 1e4]])
_STEPS = {"Add", "Sub", "Mul", "Div", "Pow", "Erf", "Tanh", "Clip", "Relu", "HardSigmoid", "com.microsoft.Gelu"}
_MOST_STEPS = 10
_MOST_DIAGONAL = 1024
"""The most channels for which a BatchNormalization of rows becomes a matrix, whose size is their square."""


def fuse(graph: ModelGraph, shapes: Shapes) -> None:
    """Rewrite in place, at opset 20 or later. Each new operation keeps the name of the last output that it replaces."""
    _activation_functions(graph, shapes)
    for node in graph.nodes():
        if node.operator == "Pow" and _scalar(graph, node.inputs[1]) == 2:
            _become(graph, node, "Mul", node.inputs[:1] * 2)
        elif node.operator == "Div":
            _layer_normalization(graph, node, shapes)
        elif node.operator == "BatchNormalization":
            _as_layer(graph, node, shapes)
    graph.prune()


def drop_nan_checks(graph: ModelGraph, observed: Mapping[str, Observed]) -> None:
    """PyTorch exports Where(IsNaN(p), 0, p) after attention's Softmax. Integers hold no NaN."""
    for node in graph.nodes():
        check = graph.producer(node.inputs[0]) if node.operator == "Where" else None
        if not check or check.operator != "IsNaN" or check.inputs != node.inputs[2:]:
            continue
        source, readers = node.inputs[2], graph.readers(node.outputs[0])
        if _scalar(graph, node.inputs[1]) is None or OUTSIDE in readers:
            continue
        if source in observed and not observed[source].flaw:
            graph.reroute(node.outputs[0], source, readers)
    graph.prune()


def _become(graph: ModelGraph, node: Node, operator: str, inputs: list[str], **attributes: Any) -> None:
    node.operator = operator
    replace_attributes(node, **attributes)
    graph.set_inputs(node, inputs)


def _scalar(graph: ModelGraph, name: str) -> float | None:
    constant = graph.constants.get(name)
    return float(constant.load().item()) if constant and constant.size == 1 else None


def _activation_functions(graph: ModelGraph, shapes: Shapes) -> None:
    """They are spelled in many ways, so each chain of elementwise steps is evaluated, and known by its values."""
    x = _POINTS
    known: list[tuple[str, dict[str, Any], Floats]] = [
        ("Gelu", {}, curves.apply(operation("Gelu", [], ""), [x])),
        ("Gelu", {"approximate": "tanh"}, x * (1 + np.tanh(np.sqrt(2 / np.pi) * (x + 0.044715 * x**3))) / 2),
        ("HardSwish", {}, x * np.clip(x / 6 + 0.5, 0, 1)),
        ("HardSigmoid", {"alpha": 1 / 6, "beta": 0.5}, np.clip(x / 6 + 0.5, 0, 1)),
    ]
    # For a tensor, each earlier one of which it is a function, and its values where that one is at `_POINTS`.
    functions: dict[str, dict[str, Floats]] = {}
    for node in graph.nodes():
        computed = graph.computed(node)
        scalars = {name: _scalar(graph, name) for name in node.inputs if name not in computed}
        if node.operator not in _STEPS or not computed or any(name and scalars[name] is None for name in scalars):
            continue
        sources = {name: {name: x} | functions.get(name, {}) for name in computed}
        roots = [root for root in sources[computed[0]] if all(root in each for each in sources.values())]
        found = functions[node.outputs[0]] = {
            root: curves.apply(node, [sources[n][root] if n in sources else scalars[n] for n in node.inputs])
            for root in roots[:_MOST_STEPS]
        }
        for root, values in found.items():
            same_rank = len(shapes.get(root, ())) == len(shapes.get(node.outputs[0], ()))
            for operator, attributes, wanted in known:
                if same_rank and np.allclose(values, wanted, rtol=1e-5, atol=2e-5):
                    _become(graph, node, operator, [root], **attributes)


def _layer_normalization(graph: ModelGraph, division: Node, shapes: Shapes) -> None:
    """(x - mean(x)) / sqrt(mean((x - mean(x))²) + epsilon) over the last axis, with the scale and bias that follow."""

    def step(name: str, operator: str) -> list[str]:
        """The inputs of the operation that gives a tensor, if it is of this kind."""
        node = graph.producer(name)
        if not node or node.operator != operator:
            return ["", ""]
        if operator != "ReduceMean":
            return node.inputs
        axes = graph.value(node.inputs[1]) if node.inputs[1:] else None
        last = axes is not None and axes.tolist() in ([-1], [len(shapes.get(name, ())) - 1])
        return node.inputs if last and node.attribute("keepdims", 1) else ["", ""]

    def centres(name: str) -> str:
        source, mean = step(name, "Sub")
        return source if step(mean, "ReduceMean")[0] == source else ""

    source = centres(division.inputs[0])
    variance, small = sorted(step(step(division.inputs[1], "Sqrt")[0], "Add"), key=graph.constants.__contains__)
    squared = step(step(variance, "ReduceMean")[0], "Mul")
    count, epsilon = (shapes.get(source) or (None,))[-1], _scalar(graph, small)
    if not isinstance(count, int) or epsilon is None or any(centres(each) != source for each in squared):
        return
    last, parameters = division, []
    for operator, neutral in (("Mul", np.ones(count, np.float32)), ("Add", np.zeros(count, np.float32))):
        reader, vector = graph.only_reader(last.outputs[0]), None
        if reader and reader.operator == operator and shapes.get(reader.outputs[0]) == shapes[source]:
            vector = channel_vector(next(filter(None, map(graph.constants.get, reader.inputs)), None), count, -1)
            last = last if vector is None else reader
        parameters.append(graph.add_constant(f"{source}_norm_{operator}", neutral if vector is None else vector.copy()))
    _become(graph, last, "LayerNormalization", [source, *parameters], epsilon=epsilon)


def _as_layer(graph: ModelGraph, node: Node, shapes: Shapes) -> None:
    """A BatchNormalization that no layer absorbed becomes a layer, and so gets a scale for each channel."""
    rank, parameters = len(shapes.get(node.inputs[0], ())), [graph.value(name) for name in node.inputs[1:]]
    vectors = [each.astype(np.float64) for each in parameters if each is not None and each.dtype == np.float32]
    if len(vectors) < 4 or rank < 2 or any(node.outputs[1:]) or (rank == 2 and len(vectors[0]) > _MOST_DIAGONAL):
        return
    gain, offset, mean, variance = vectors
    scale = gain / np.sqrt(variance + node.attribute("epsilon", 1e-5))
    weight = np.diag(scale) if rank == 2 else scale.reshape(-1, *[1] * (rank - 1))
    pairs = zip(node.inputs[1:], (weight, offset - mean * scale), strict=False)
    inputs = [node.inputs[0], *(graph.add_constant(name, values.astype(np.float32)) for name, values in pairs)]
    _become(graph, node, "Gemm" if rank == 2 else "Conv", inputs, group=None if rank == 2 else len(scale))
