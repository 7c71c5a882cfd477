"""Read from a quantized file how much of its weighted layers' work is done on 8-bit inputs."""

import math
from pathlib import Path
from typing import NamedTuple

import onnx
import onnxruntime
from labelled import Feed
from onnx import NodeProto, helper

WEIGHTED = ("Conv", "ConvTranspose", "MatMul", "Gemm")
INTEGER = {
    "ConvInteger": 1,
    "MatMulInteger": 1,
    "MatMulIntegerToFloat": 1,
    "DynamicQuantizeMatMul": 1,
    "QLinearConv": 3,
    "QLinearMatMul": 3,
    "QGemm": 3,
}
"""Operators that always multiply 8-bit numbers, and which of their inputs is the weight."""
MOVES = ("Identity", "Reshape", "Transpose", "Flatten", "Squeeze", "Unsqueeze")


class Layer(NamedTuple):
    """A node with one constant operand."""

    node: NodeProto
    activation: str
    weight: str


def constants(graph: onnx.GraphProto) -> set[str]:
    """The tensors that do not depend on the graph's inputs."""
    found = {"", *(tensor.name for tensor in graph.initializer)}
    for node in graph.node:
        if found.issuperset(node.input):
            found.update(node.output)
    return found


def layers(graph: onnx.GraphProto) -> list[Layer]:
    """The weighted layers of the main graph."""
    constant, found = constants(graph), []
    for node in graph.node:
        if node.op_type in (*WEIGHTED, *INTEGER, "MatMulNBits"):
            left, right = node.input[0], node.input[INTEGER.get(node.op_type, 1)]
            if (left in constant) != (right in constant):
                found.append(Layer(node, right, left) if left in constant else Layer(node, left, right))
    return found


def share_in_8_bits(path: Path, feed: Feed) -> float:
    """The share of the weighted layers' multiply-adds on `feed` that have an 8-bit input and an integer weight."""
    model = onnx.load(path)
    weighted = layers(model.graph)
    producers = {output: node for node in model.graph.node for output in node.output}

    def integers(name: str) -> str | None:
        """The tensor that `name` was dequantized from."""
        while name in producers and producers[name].op_type in MOVES:
            name = producers[name].input[0]
        return producers[name].input[0] if name in producers and producers[name].op_type == "DequantizeLinear" else None

    ends = {name for layer in weighted for name in (layer.node.input[0], layer.weight, layer.node.output[0])}
    shapes, types = _observe(model, feed, ends, {integers(layer.activation) or "" for layer in weighted} - {""})
    total = narrow = 0
    for node, activation, weight in weighted:
        work = _multiply_adds(node.op_type, shapes[node.input[0]], shapes[weight], shapes[node.output[0]])
        total += work
        if node.op_type == "MatMulNBits":  # At this level its kernel rounds each block of the input to 8 bits.
            narrow += work * any(each.name == "accuracy_level" and each.i == 4 for each in node.attribute)
        elif node.op_type in INTEGER or (types.get(integers(activation)) in ("int8", "uint8") and integers(weight)):
            narrow += work
    return narrow / total if total else math.nan


def _multiply_adds(operator: str, first: list[int], weight: list[int], output: list[int]) -> int:
    if "Conv" in operator:
        return math.prod(first if operator == "ConvTranspose" else output) * math.prod(weight[1:])
    if "Gemm" in operator:  # Either operand may be transposed.
        return math.prod(first) * output[1]
    return math.prod(output) * first[-1]


def _observe(
    model: onnx.ModelProto, feed: Feed, shaped: set[str], typed: set[str]
) -> tuple[dict[str, list[int]], dict[str | None, str]]:
    """Run the model as it is written, for the shapes of some tensors and the types of others. This edits `model`."""
    model.graph.node.extend(helper.make_node("Shape", [name], [f"{name}:shape"]) for name in shaped)
    wanted = [*(f"{name}:shape" for name in shaped), *typed]
    model.graph.output.extend(map(helper.make_empty_tensor_value_info, wanted))
    options = onnxruntime.SessionOptions()
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    options.intra_op_num_threads, options.log_severity_level = 1, 3
    found = dict(
        zip(wanted, onnxruntime.InferenceSession(model.SerializeToString(), options).run(wanted, feed), strict=False)
    )
    return {name: found[f"{name}:shape"].tolist() for name in shaped}, {name: found[name].dtype.name for name in typed}
