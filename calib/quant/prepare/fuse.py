"""Merge into each layer the scaling and shifting that follow it, so that one rounding serves them all."""

import numpy as np

from calib.core.histogram import Floats
from calib.exec.graph.nodes import Node
from calib.quant.graph import layers
from calib.quant.graph.constant import channel_vector
from calib.quant.graph.layers import Layer
from calib.quant.graph.model import ModelGraph, set_attributes
from calib.quant.graph.proto import Shapes


def fuse(graph: ModelGraph, shapes: Shapes) -> None:
    """Rewrite in place. Afterwards a Gemm with constant weights and a constant bias has no alpha or beta."""
    for found in layers.find(graph):
        if found.kind != "product" or found.side == 0 or found.weight.dtype != np.float32:
            continue
        _standardize(found, shapes)
        [layer] = layers.of(graph, found.node)
        if layer.takes_bias and layer.node.operator in ("Conv", "ConvTranspose", "Gemm"):
            _absorb_followers(layer)
    graph.prune()


def _standardize(layer: Layer, shapes: Shapes) -> None:
    graph, node, rank = layer.graph, layer.node, len(shapes.get(layer.input, ()))
    if node.operator == "MatMul" and 2 < layer.weight.ndim <= rank and set(layer.weight.shape[:-2]) == {1}:
        layer.replace_weight(layer.weight.reshaped(layer.weight.shape[-2:]))
    if node.operator == "MatMul" and layer.weight.ndim == rank == 2:
        # ONNX Runtime would make this change itself, but then with a float bias that bars its integer kernel.
        node.operator = "Gemm"
    if node.operator != "Gemm":
        return
    if (alpha := node.attribute("alpha", 1.0)) != 1:
        layer.replace_weight(layer.weight.scaled(np.array(alpha, np.float32)))
        set_attributes(node, alpha=None)
    if any(node.inputs[2:]):
        bias = channel_vector(graph.constants.get(node.inputs[2]), layer.outputs, -1)
        if bias is None:
            return
        if node.attribute("beta", 1.0) != 1 or graph.constants[node.inputs[2]].shape != bias.shape:
            graph.set_input(node, 2, graph.add_constant(node.inputs[2], bias * np.float32(node.attribute("beta", 1.0))))
    set_attributes(node, beta=None)


def _absorb_followers(layer: Layer) -> None:
    graph = layer.graph
    while (follower := graph.only_reader(layer.output)) and (affine := _affine(layer, follower)):
        scale, shift = affine
        if (scale != 1).any():
            if len(graph.readers(layer.weight_name)) > 1:
                return  # Scaled copies of shared weights would make the file larger.
            layer.scale_outputs(scale)
        layer.add_bias(shift)
        graph.remove(follower)
        graph.set_output(layer.node, follower.outputs[0])


def _affine(layer: Layer, node: Node) -> tuple[Floats, Floats] | None:
    """The scale and shift that `node` applies to each channel of the layer's output, if that is all it does."""
    channels, rank = layer.outputs, layer.weight.ndim
    others = [layer.graph.constants.get(name) for name in node.inputs if name != layer.output]
    if node.operator == "BatchNormalization" and not node.attribute("training_mode") and not any(node.outputs[1:]):
        vectors = [each.load().astype(np.float64) for each in others if each and each.shape == (channels,)]
        if len(vectors) < 4:
            return None
        gain, offset, mean, variance = vectors
        scale = gain / np.sqrt(variance + node.attribute("epsilon", 1e-5))
        return scale, offset - mean * scale
    if len(others) != 1 or others[0] is None or others[0].ndim > rank:
        return None
    vector = channel_vector(others[0], channels, 1 - rank)
    if vector is None or not np.isfinite(vector).all():
        return None
    one, zero, first = np.ones(channels), np.zeros(channels), node.inputs[0] == layer.output
    if node.operator == "Div" and first and vector.all():
        return 1 / vector, zero
    difference = (one, -vector) if first else (-one, vector)
    return {"Add": (one, vector), "Mul": (vector, zero), "Sub": difference}.get(node.operator)
