"""Hash the weights that each tensor is computed from, in a way that survives an optimizer's rewriting.

Comparing two models on one input misses some changes: the input reads only two rows of an embedding, stays within a
Clip's bounds, and leaves some channels dead. These hashes catch those. They have 48 bits, so that a float64 holds one.
"""

import numpy as np
from onnx import TensorProto
from onnx.numpy_helper import from_array

from calib.exec.graph import elements, fingerprint, operators
from calib.exec.graph.nodes import Index

_KERNEL_INPUTS = {**{name: 1 for name in operators.WEIGHTED if "." not in name}, "Gather": 0}
"""The position of the matrix, filter or table. Fused operators are left out, as their weights have been rewritten."""
_SCALING = {"Mul", "Div", "BatchNormalization"}


def hashes(index: Index) -> tuple[dict[str, int], dict[str, int]]:
    """By value: a hash of all the float weights that its operation reads, and one of its kernel.

    A value's kernel is the matrix, filter or table of the layer that gives it, perhaps through the addition of a bias.
    A layer that follows a constant scaling has none, since an optimizer may fold the scale into its weights.
    """

    def hashed(weight: TensorProto) -> int:
        return int.from_bytes(fingerprint.weight_hash(index.model, weight)[:6])

    own = {value: hashed(weight) for value, weight in index.weights.items() if weight.data_type in elements.FLOATS}
    constants, weights, kernels, scaled = index.constants(), {}, {}, set()
    for node in index.main.walk():
        # Before opset 11, a Clip holds its bounds as attributes.
        bounds = [from_array(np.array(a.f, np.float32)) for a in node.proto.attribute if node.operator == "Clip"]
        total = sum(own.get(value, 0) for value in node.inputs) + sum(map(hashed, bounds))
        weights.update(dict.fromkeys(node.outputs, total % (1 << 48)))
        varying = [value for value in node.reads if value not in constants]
        if len(varying) != 1 or not node.outputs:
            continue
        if node.operator in _KERNEL_INPUTS and len(node.inputs) > 1:
            if varying[0] not in scaled:
                kernels[node.outputs[0]] = own.get(node.inputs[_KERNEL_INPUTS[node.operator]], 0)
        elif node.operator in ("Add", "Identity"):
            kernels[node.outputs[0]] = kernels.get(varying[0], 0)
            scaled |= {node.outputs[0]} if varying[0] in scaled else set()
        elif node.operator in _SCALING:
            scaled.add(node.outputs[0])
    return weights, kernels
