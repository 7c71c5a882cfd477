"""ONNX Runtime's fused Attention has an integer kernel, QAttention, which its optimizer does not make from Q/DQ."""

import numpy as np

from calib.exec.graph.nodes import Node
from calib.quant.graph.model import ModelGraph, set_attributes
from calib.quant.graph.proto import Shapes

ATTENTION = "com.microsoft.Attention"


def has_kernel(node: Node) -> bool:
    """QAttention lacks an added bias, a shared cache, rotary embeddings, and values of another size than the keys."""
    same_sizes = len(set(node.attribute("qkv_hidden_sizes", [0]))) == 1
    return same_sizes and not any(node.inputs[5:]) and not node.attribute("do_rotary")


def fuse_attention(graph: ModelGraph, shapes: Shapes) -> None:
    """For each Attention whose input and weights are dequantized from 8 bits."""
    for node in graph.nodes():
        source, weights = map(graph.producer, node.inputs[:2]) if node.operator == ATTENTION else (None, None)
        if not source or not weights or {source.operator, weights.operator} != {"DequantizeLinear"}:
            continue
        rounding, zero_point = graph.producer(source.inputs[0]), graph.constants[source.inputs[2]].load()
        if not rounding or zero_point.itemsize > 1:
            continue
        # It takes only uint8, in which int8's levels lie 128 higher.
        unsigned = np.array(int(zero_point) - np.iinfo(zero_point.dtype).min, np.uint8)
        scale, zero = source.inputs[1], graph.add_constant(source.inputs[2], unsigned)
        integers = graph.compute(
            "QuantizeLinear", [rounding.inputs[0], scale, zero], source.inputs[0], graph.home(node)
        )
        bias, mask, past = (*node.inputs[2:], "", "", "")[:3]
        bias = bias or graph.add_constant("bias", np.zeros(graph.constants[weights.inputs[0]].shape[1], np.float32))
        inputs = [integers, weights.inputs[0], bias, scale, weights.inputs[1], mask, zero, weights.inputs[2], past]
        node.operator = "com.microsoft.QAttention"
        set_attributes(node, qkv_hidden_sizes=None, rotary_embedding_dim=None)
        graph.set_inputs(node, inputs if past else inputs[:-1])
