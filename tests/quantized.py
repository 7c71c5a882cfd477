"""Look into a quantized model's file, and measure it, with nothing of calib's."""

from collections import Counter

import numpy as np
import onnx
import onnxruntime
from onnx import numpy_helper

WEIGHTED = ("Conv", "ConvTranspose", "MatMul", "Gemm")


def normal(*shape, seed=0, scale=1.0):
    return (np.random.default_rng([seed, *shape]).normal(size=shape) * scale).astype(np.float32)


def nodes(graph):
    for node in graph.node:
        yield node
        for attribute in node.attribute:
            if attribute.HasField("g"):
                yield from nodes(attribute.g)


def weights(path):
    return {tensor.name: numpy_helper.to_array(tensor) for tensor in onnx.load(path).graph.initializer}


def layers(path):
    """For each Conv, MatMul or Gemm, the integer type of each of its two operands, or None for float."""
    every, stored = list(nodes(onnx.load(path).graph)), weights(path)
    types = {n.output[0]: stored[n.input[2]].dtype.name for n in every if n.op_type == "DequantizeLinear"}
    return [tuple(types.get(name) for name in node.input[:2]) for node in every if node.op_type in WEIGHTED]


def kernels(path):
    """The operators that ONNX Runtime really runs."""
    options = onnxruntime.SessionOptions()
    options.optimized_model_filepath = str(path.with_suffix(".optimized.onnx"))
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_ENABLE_EXTENDED
    onnxruntime.InferenceSession(path, options)
    return Counter(node.op_type for node in nodes(onnx.load(options.optimized_model_filepath).graph))


def outputs(path, samples, output=0):
    session = onnxruntime.InferenceSession(path)
    return np.array([session.run(None, feed)[output] for feed in samples], float)


def sqnr(model, other, samples, output=0):
    wanted, actual = (outputs(path, samples, output) for path in (model, other))
    signal, noise = (np.square(each - each.mean(-1, keepdims=True)).sum() for each in (wanted, actual - wanted))
    return 10 * np.log10(signal / noise) if noise else np.inf
