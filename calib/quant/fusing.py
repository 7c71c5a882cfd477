"""Merge into each layer the scaling and shifting that follow it, so that one rounding serves them all."""

import numpy as np
from onnx import NodeProto

from calib.exec.graph.nodes import Node
from calib.quant.folding import Shapes
from calib.quant.network import Array, Network, along


def fuse(network: Network, shapes: Shapes) -> None:
    """Rewrite in place. Afterwards each Gemm that has constant weights has no alpha or beta."""
    readers, absorbed = network.readers(), set()
    homes = {node: graph for graph in network.graphs() for node in graph.nodes}
    for node in network.main.walk():
        if node.operator not in ("Conv", "ConvTranspose", "MatMul", "Gemm") or not _standardize(network, node, shapes):
            continue
        while len(following := readers[node.outputs[0]]) == 1 and homes.get(following[0]) is homes[node]:
            affine = _affine(network, following[0], node)
            if affine is None or (len(readers[node.inputs[1]]) > 1 and (affine[0] != 1).any()):
                break
            rescale(network, node, *affine)
            node.outputs = following[0].outputs[:1]
            absorbed.add(following[0])
    for graph in network.graphs():
        graph.nodes = [node for node in graph.nodes if node not in absorbed]
    network.prune()


def output_axis(node: Node) -> int:
    """The axis of a Conv, ConvTranspose or Gemm's weights that its output channels run along."""
    return int(node.operator == "ConvTranspose" or (node.operator == "Gemm" and not node.attribute("transB")))


def rescale(network: Network, node: Node, scale: Array, shift: Array) -> None:
    """Make a Conv, ConvTranspose or Gemm give `scale * y + shift` for each channel, in place of `y`."""
    weight = network.weights[node.inputs[1]]
    if (scale != 1).any():
        scaled = weight * along(scale, output_axis(node), weight.ndim)
        node.inputs[1] = network.add_weight(node.inputs[1], scaled)
    bias = network.weights[node.inputs[2]] if any(node.inputs[2:]) else np.zeros(weight.shape[output_axis(node)])
    node.inputs[2:] = [network.add_weight(f"{node.outputs[0]}_bias", (bias * scale + shift).astype(np.float32))]


def has_plain_bias(network: Network, node: Node) -> bool:
    """Whether `rescale` applies."""
    if node.operator == "MatMul" or (node.operator == "ConvTranspose" and node.attribute("group", 1) > 1):
        return False
    bias = network.weights.get(node.inputs[2]) if any(node.inputs[2:]) else np.zeros(0)
    return bias is not None and bias.ndim == 1 and node.inputs[1] in network.weights


def channel_vector(array: Array | None, channels: int, axis: int) -> Array | None:
    """A constant as one value for each channel, if it broadcasts along the negative `axis` and no other."""
    if array is None or array.dtype != np.float32 or array.size not in (1, channels):
        return None
    if array.size > 1 and (array.ndim < -axis or array.shape[axis] != channels):
        return None
    return np.broadcast_to(array.reshape(-1), channels)


def _standardize(network: Network, node: Node, shapes: Shapes) -> bool:
    weight = network.weights.get(node.inputs[1])
    if weight is None or weight.dtype != np.float32:
        return False
    if node.operator == "MatMul" and weight.ndim == len(shapes.get(node.inputs[0], ())) == 2:
        # ONNX Runtime would make this change itself, but then with a float bias that bars its integer kernel.
        node.operator = "Gemm"
    if node.operator == "Gemm":
        alpha, beta = node.attribute("alpha", 1.0), node.attribute("beta", 1.0)
        if any(node.inputs[2:]):
            bias = channel_vector(network.weights.get(node.inputs[2]), weight.shape[output_axis(node)], -1)
            if bias is None:
                return False
            node.inputs[2] = network.add_weight(node.inputs[2], bias * np.float32(beta))
        if alpha != 1:
            node.inputs[1] = network.add_weight(node.inputs[1], weight * np.float32(alpha))
        old, kept = node.proto, [each for each in node.proto.attribute if each.name.startswith("trans")]
        node.proto = NodeProto(op_type=old.op_type, name=old.name, input=old.input, output=old.output, attribute=kept)
    return has_plain_bias(network, node)


def _affine(network: Network, node: Node, layer: Node) -> tuple[Array, Array] | None:
    """The scale and shift that `node` applies to each channel of the layer's output, if that is all it does."""
    weight = network.weights[layer.inputs[1]]
    channels = weight.shape[output_axis(layer)]
    others = [network.weights.get(name) for name in node.inputs if name != layer.outputs[0]]
    if node.operator == "BatchNormalization" and not node.attribute("training_mode") and not any(node.outputs[1:]):
        vectors = [array for array in others if array is not None and array.shape == (channels,)]
        if len(vectors) < 4:
            return None
        gain, offset, mean, variance = (vector.astype(np.float64) for vector in vectors)
        scale = gain / np.sqrt(variance + node.attribute("epsilon", 1e-5))
        return scale, offset - mean * scale
    if len(others) != 1 or others[0] is None or others[0].ndim > weight.ndim:
        return None
    vector = channel_vector(others[0], channels, 1 - weight.ndim)
    if vector is None or not np.isfinite(vector).all():
        return None
    one, zero, first = np.ones(channels), np.zeros(channels), node.inputs[0] == layer.outputs[0]
    if node.operator == "Div" and first and vector.all():
        return 1 / vector, zero
    difference = (one, -vector) if first else (-one, vector)
    return {"Add": (one, vector), "Mul": (vector, zero), "Sub": difference}.get(node.operator)
