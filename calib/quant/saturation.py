"""Narrow a convolution's range to the values that its activation function tells apart.

HardSwish gives zero for anything under -3, so levels spent down there are wasted. Exporters spell such functions in
many ways, so the operations are run on a sweep of values, not recognized.
"""

from dataclasses import replace

import numpy as np
from onnx import TensorProto, TypeProto, helper

from calib.core.ranges import Range
from calib.exec.graph import Graph, Node
from calib.exec.runtime import Runtime
from calib.quant.network import Array, Network
from calib.quant.running import Session

_POINTWISE = {
    *("Add", "Sub", "Mul", "Div", "Pow", "Neg", "Min", "Max", "Erf", "Exp", "Tanh", "Sigmoid", "Softplus"),
    *("Relu", "Clip", "Elu", "Selu", "Celu", "Gelu", "Mish", "Swish", "HardSigmoid", "HardSwish"),
    *("com.microsoft.Gelu", "com.microsoft.QuickGelu"),
}
_SWEEP = 2049
_TOLERANCE = 1e-4
"""A function is flat while it stays within this of its last value, or this share of its span if that is under 1."""


def narrowed(network: Network, readers: dict[str, list[Node]], name: str, whole: Range) -> Range:
    """The part of `whole` beyond which the model cannot tell one value of a tensor from another."""
    nodes, exits = _function(network, readers, name)
    if name in exits or not nodes:
        return whole
    sweep = np.linspace(*whole, _SWEEP, dtype=np.float32)
    vector = helper.make_tensor_type_proto(TensorProto.FLOAT, [None])
    graph = Graph([name], exits, nodes, input_types=[vector], output_types=[TypeProto()] * len(exits))
    constants = {read: network.weights[read] for node in nodes for read in node.reads if read in network.weights}
    session = Session(replace(network, main=graph, weights=constants), Runtime(), optimize=False)
    curves = np.array([curve.reshape(-1) for curve in session.run({name: sweep}).values()])
    if not np.isfinite(curves).all():
        return whole
    first, last = _flat_length(curves) - 1, _SWEEP - _flat_length(curves[:, ::-1])
    return (float(sweep[first]), float(sweep[last])) if first < last else whole


def _function(network: Network, readers: dict[str, list[Node]], name: str) -> tuple[list[Node], list[str]]:
    """The operations that depend on nothing but one value of the tensor, and those of their results that go on."""
    names, nodes = [name], []
    for known in names:
        for node in readers[known]:
            scalars = [read in network.weights and network.weights[read].size == 1 for read in node.reads]
            alone = all(scalar or read in names for read, scalar in zip(node.reads, scalars, strict=True))
            if node.operator in _POINTWISE and alone and node not in nodes:
                nodes.append(node)
                names.append(node.outputs[0])
    return nodes, [known for known in names if not set(nodes).issuperset(readers[known])]


def _flat_length(curves: Array) -> int:
    tolerance = _TOLERANCE * np.ptp(curves, axis=1, keepdims=True).clip(max=1)
    return int((np.abs(curves - curves[:, :1]) <= tolerance).all(axis=0).cumprod().sum())
