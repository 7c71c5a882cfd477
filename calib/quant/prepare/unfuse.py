"""Spell ONNX Runtime's fused layers, as its optimizer saves them, in standard operators, which have integer forms."""

import numpy as np

from calib.exec.graph.nodes import Node
from calib.quant.graph.model import ModelGraph, replace_attributes, set_attributes

_PARAMETERS = {"LeakyRelu": ("alpha",), "HardSigmoid": ("alpha", "beta"), "Elu": ("alpha",), "Selu": ("alpha", "gamma")}
_PARAMETERS |= {"ThresholdedRelu": ("alpha",)} | dict.fromkeys(("Relu", "Tanh", "Sigmoid", "Softplus", "Softsign"), ())
"""The activations that can be fused, and the attributes that their parameters become."""


def unfuse(graph: ModelGraph) -> None:
    """Rewrite in place. The last new operation takes over the fused one's output."""
    for node in graph.nodes():
        activation = node.attribute("activation", b"").decode() if "Fused" in node.operator else ""
        known = activation in _PARAMETERS or activation in ("", "Clip")
        if node.operator == "com.microsoft.FusedConv" and known:
            _conv(graph, node, activation)
        elif node.operator == "com.microsoft.FusedGemm" and known:
            _gemm(graph, node, activation)
        elif node.operator == "com.microsoft.FusedMatMul":
            _matmul(graph, node)


def _conv(graph: ModelGraph, node: Node, activation: str) -> None:
    parameters, added = node.attribute("activation_params", []), node.inputs[3:]
    node.operator = "Conv"
    set_attributes(node, activation=None, activation_params=None)
    graph.set_inputs(node, list(filter(None, node.inputs[:3])))
    last = graph.follow(node, "convolved", "Add", added) if any(added) else node
    if activation == "Clip" and graph.opsets[""] < 11:
        graph.follow(last, "linear", "Clip", min=parameters[0], max=parameters[1])
    elif activation == "Clip":
        graph.follow(last, "linear", "Clip", [graph.add_constant("bound", np.array(p, np.float32)) for p in parameters])
    elif activation:
        graph.follow(last, "linear", activation, **dict(zip(_PARAMETERS[activation], parameters, strict=False)))


def _gemm(graph: ModelGraph, node: Node, activation: str) -> None:
    given = {name: node.attribute(f"activation_{name}") for name in _PARAMETERS.get(activation, ())}
    node.operator = "Gemm"
    set_attributes(node, activation=None, activation_alpha=None, activation_beta=None, activation_gamma=None)
    if activation:
        graph.follow(node, "linear", activation, **{name: value for name, value in given.items() if value is not None})


def _matmul(graph: ModelGraph, node: Node) -> None:
    weight = graph.constants.get(node.inputs[1])
    if weight is None or weight.ndim != 2 or any(map(node.attribute, ("transA", "transBatchA", "transBatchB"))):
        return
    weight = weight.scaled(np.array(node.attribute("alpha", 1.0), weight.dtype))
    weight = weight.transposed((1, 0)) if node.attribute("transB") else weight
    node.operator = "MatMul"
    replace_attributes(node)
    graph.set_input(node, 1, graph.add_constant(node.inputs[1], weight))
