"""Raise a model's opset, rewriting each operator whose form or meaning changed on the way.

onnx's own converter renames tensors, which would cut them off from their statistics, and it changes what Resize does.
"""

from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np

from calib.core.errors import CalibError
from calib.exec.graph.nodes import Node
from calib.quant.graph.model import ModelGraph, label, replace_attributes, set_attributes
from calib.quant.graph.proto import Shapes

Rewrite = Callable[[ModelGraph, Node, Shapes], None]


def upgrade(graph: ModelGraph, opset: int, shapes: Shapes) -> bool:
    """Rewrite in place, and say whether any operation had to change."""
    changed = False
    for version in range(graph.opsets[""] + 1, opset + 1):
        for node in graph.nodes() if version in _REWRITES else ():
            if rewrite := _REWRITES[version].get(node.operator):
                rewrite(graph, node, shapes)
                changed = True
    if any(not node.bodies and any(each.HasField("g") for each in node.proto.attribute) for node in graph.nodes()):
        changed = True  # These subgraphs were not entered, so only a run can show that they still mean the same.
    graph.opsets[""] = opset
    return changed


def _to_inputs(*names: str, dtype: type = np.int64, defaults: tuple[float, ...] = ()) -> Rewrite:
    """These attributes became the inputs after the first, in this order."""

    def rewrite(graph: ModelGraph, node: Node, shapes: Shapes) -> None:
        for position, name in enumerate(names):
            value = node.attribute(name, defaults[position] if defaults else None)
            if value is not None:
                graph.set_input(node, 1 + position, graph.add_constant(name, np.array(value, dtype)))
        set_attributes(node, **dict.fromkeys(names))

    return rewrite


def _top_k(graph: ModelGraph, node: Node, shapes: Shapes) -> None:
    graph.set_input(node, 1, graph.add_constant("k", np.array([node.attribute("k")], np.int64)))
    set_attributes(node, k=None)


def _pad(graph: ModelGraph, node: Node, shapes: Shapes) -> None:
    _to_inputs("pads")(graph, node, shapes)
    if value := node.attribute("value"):
        graph.set_input(node, 2, graph.add_constant("value", np.array(value, np.float32)))
    set_attributes(node, value=None)


def _renamed(operator: str, graph: ModelGraph, node: Node, shapes: Shapes) -> None:
    node.operator = operator


def _dropped(name: str, graph: ModelGraph, node: Node, shapes: Shapes) -> None:
    set_attributes(node, **{name: None})


def _batch_normalization(graph: ModelGraph, node: Node, shapes: Shapes) -> None:
    if not node.attribute("spatial", 1):
        _refuse("has statistics for each position")(graph, node, shapes)
    set_attributes(node, spatial=None)


def _resize(graph: ModelGraph, node: Node, shapes: Shapes) -> None:
    """Opset 10 maps pixel i to i / scale. Its nearest mode rounds that down when enlarging, and up when shrinking."""
    source, scales, home = *node.inputs, graph.home(node)
    roi = graph.add_constant("roi", np.zeros(0, np.float32))
    placing = {"coordinate_transformation_mode": "asymmetric"}
    known = graph.value(scales)
    if node.attribute("mode", b"nearest") == b"nearest" and (known is None or known.min() < 1):
        one = graph.add_constant("one", np.ones(1, np.float32))
        if known is None:
            down, scales = (graph.compute(side, [scales, one], scales, home) for side in ("Min", "Max"))
        else:
            down, scales = (graph.add_constant(scales, side(known, 1)) for side in (np.minimum, np.maximum))
        source = graph.compute("Resize", [source, roi, down], f"{source}_shrunk", home, nearest_mode="ceil", **placing)
        if known is not None and known.max() <= 1:
            node.operator = "Identity"
            set_attributes(node, mode=None)
            graph.set_inputs(node, [source])
            return
    set_attributes(node, nearest_mode="floor", **placing)
    graph.set_inputs(node, [source, roi, scales])


def _resize_like_tensorflow(graph: ModelGraph, node: Node, shapes: Shapes) -> None:
    """Opset 13 dropped this way of placing pixels. It is half a pixel beyond half_pixel, which rounding absorbs."""
    rounding = {b"floor": "round_prefer_ceil", b"round_prefer_floor": "ceil"}
    mode = rounding.get(node.attribute("nearest_mode", b"round_prefer_floor"))
    nearest = node.attribute("mode", b"nearest") == b"nearest"
    if node.attribute("coordinate_transformation_mode") == b"tf_half_pixel_for_nn" and nearest and mode:
        set_attributes(node, coordinate_transformation_mode="half_pixel", nearest_mode=mode)


def _softmax(graph: ModelGraph, node: Node, shapes: Shapes) -> None:
    """Before opset 13, it worked over all the axes from `axis` on, taken as one."""
    source, axis, home = node.inputs[0], node.attribute("axis", 1), graph.home(node)
    set_attributes(node, axis=-1)
    if axis != -1 and axis != len(shapes.get(source, ())) - 1:
        flat = graph.compute("Flatten", [source], f"{source}_rows", home, axis=axis)
        graph.set_inputs(node, [flat])
        result = node.outputs[0]
        graph.follow(node, "rows", "Reshape", [graph.compute("Shape", [source], f"{source}_shape", home)])
        graph.aliases |= {flat: [source], node.outputs[0]: [result]}


def _split(graph: ModelGraph, node: Node, shapes: Shapes) -> None:
    if not any(node.inputs[1:]):
        set_attributes(node, num_outputs=len(node.outputs))


def _roi_align(graph: ModelGraph, node: Node, shapes: Shapes) -> None:
    set_attributes(node, coordinate_transformation_mode="output_half_pixel")


def _grid_sample(graph: ModelGraph, node: Node, shapes: Shapes) -> None:
    set_attributes(node, mode=node.attribute("mode", b"bilinear").removeprefix(b"bi"))


def _dft(graph: ModelGraph, node: Node, shapes: Shapes) -> None:
    graph.set_input(node, 2, graph.add_constant("axis", np.array(node.attribute("axis", 1), np.int64)))
    set_attributes(node, axis=None)


def _group_normalization(graph: ModelGraph, node: Node, shapes: Shapes) -> None:
    """Its scale and bias had a value for each group, and from opset 21 have one for each channel."""
    home = graph.home(node)
    column, row = (graph.add_constant("shape", np.array(shape)) for shape in ([-1, 1], [-1]))
    channels = graph.compute("Shape", node.inputs[:1], "channels", home, start=1, end=2)
    groups = graph.add_constant("groups", np.array([node.attribute("num_groups")]))
    repeats = graph.compute("Div", [channels, groups], "repeats", home)
    for position in (1, 2):
        name = node.inputs[position]
        spread = graph.compute("Expand", [graph.compute("Reshape", [name, column], name, home), repeats], name, home)
        graph.set_input(node, position, graph.compute("Reshape", [spread, row], name, home))


def _image_scaler(graph: ModelGraph, node: Node, shapes: Shapes) -> None:
    bias = np.reshape(node.attribute("bias", 0.0), (-1, 1, 1))
    _spell(graph, node, ("Mul", node.attribute("scale", 1.0)), ("Add", bias))


def _affine(graph: ModelGraph, node: Node, shapes: Shapes) -> None:
    _spell(graph, node, ("Mul", node.attribute("alpha", 1.0)), ("Add", node.attribute("beta", 0.0)))


def _scaled(function: str, graph: ModelGraph, node: Node, shapes: Shapes) -> None:
    """These compute alpha * function(beta * x)."""
    _spell(graph, node, ("Mul", node.attribute("beta")), (function,), ("Mul", node.attribute("alpha")))


def _crop(graph: ModelGraph, node: Node, shapes: Shapes) -> None:
    left, top, right, bottom = node.attribute("border")
    size, end = node.attribute("scale"), np.iinfo(np.int64).max
    ends = [top + size[0], left + size[1]] if size else [-bottom or end, -right or end]
    _spell(graph, node, ("Slice", [top, left], ends, [2, 3]), dtype=np.int64)


def _spell(graph: ModelGraph, node: Node, *steps: tuple[Any, ...], dtype: type = np.float32) -> None:
    """Replace an operation by a chain of others. Each step is an operator, and the values of its constant inputs."""
    replace_attributes(node)
    for position, (operator, *values) in enumerate(steps):
        constants = [graph.add_constant(operator.lower(), np.array(each, dtype)) for each in values]
        if position:
            node = graph.follow(node, "step", operator, constants)
        else:
            node.operator = operator
            graph.set_inputs(node, [node.inputs[0], *constants])


def _mean_variance_normalization(graph: ModelGraph, node: Node, shapes: Shapes) -> None:
    if not node.attribute("normalize_variance", 1):
        _refuse("leaves the variance as it is")(graph, node, shapes)
    axes = [0, 1, 2, 3] if node.attribute("across_channels") else [0, 2, 3]
    set_attributes(node, across_channels=None, normalize_variance=None, axes=axes)


def _refuse(why: str) -> Rewrite:
    def rewrite(graph: ModelGraph, node: Node, shapes: Shapes) -> None:
        raise CalibError(
            f"the opset of {graph.model.path} cannot be raised, since {node.operator} {label(node)!r} {why}: export it "
            "at a later one, or quantize its weights alone with --activations float"
        )

    return rewrite


_LARGEST = float(np.finfo(np.float32).max)
_REDUCTIONS = ("L1", "L2", "LogSum", "LogSumExp", "Max", "Mean", "Min", "Prod", "SumSquare")
_REWRITES: dict[int, dict[str, Rewrite]] = {
    9: {
        "Upsample": _to_inputs("scales", dtype=np.float32),
        "BatchNormalization": _batch_normalization,
        "MeanVarianceNormalization": _mean_variance_normalization,
        "Scan": _refuse("has the batch axis of opset 8"),
    },
    10: {
        "Upsample": partial(_renamed, "Resize"),
        "Slice": _to_inputs("starts", "ends", "axes"),
        "TopK": _top_k,
        # The rest were experimental, and were dropped. Early exporters used them, and ONNX Runtime still runs them.
        "ImageScaler": _image_scaler,
        "Affine": _affine,
        "ScaledTanh": partial(_scaled, "Tanh"),
        "ParametricSoftplus": partial(_scaled, "Softplus"),
        "Crop": _crop,
        "DynamicSlice": partial(_renamed, "Slice"),
    },
    11: {
        "Resize": _resize,
        "Clip": _to_inputs("min", "max", dtype=np.float32, defaults=(-_LARGEST, _LARGEST)),
        "Pad": _pad,
        "Scatter": partial(_renamed, "ScatterElements"),
    },
    12: {"Dropout": partial(_dropped, "ratio")},
    13: {
        **dict.fromkeys(("Squeeze", "Unsqueeze", "ReduceSum"), _to_inputs("axes")),
        **dict.fromkeys(("Softmax", "LogSoftmax", "Hardmax"), _softmax),
        "Split": _to_inputs("split"),
        "Resize": _resize_like_tensorflow,
    },
    16: {"RoiAlign": _roi_align},
    18: {**dict.fromkeys((f"Reduce{kind}" for kind in _REDUCTIONS), _to_inputs("axes")), "Split": _split},
    20: {"GridSample": _grid_sample, "DFT": _dft},
    21: {"GroupNormalization": _group_normalization},
}
"""By the opset that brought the change. All other changes only added types or options."""
