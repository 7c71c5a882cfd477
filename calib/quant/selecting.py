"""Decide which weights are quantized, and say why the others are not."""

from collections.abc import Mapping, Sequence
from fnmatch import fnmatchcase

import numpy as np

from calib.core.errors import CalibError
from calib.exec.graph.nodes import Node
from calib.quant.layers import Layer
from calib.quant.network import Network
from calib.quant.observed import Observed
from calib.quant.placing import MOVING

MOST_DISPARITY = 64.0
"""A part that spans less than this share of the tensor that it joins would get fewer than four levels."""
_POOLS = {"GlobalAveragePool", "GlobalMaxPool", "GlobalLpPool", "ReduceMean", "ReduceMax", "ReduceSum"}


def label(node: Node) -> str:
    """What the user's file calls an operation."""
    return node.proto.name or next(filter(None, (*node.proto.output, *node.outputs)))


def excluded(
    network: Network, nodes: Sequence[Node], constants: set[str], include: Sequence[str], exclude: Sequence[str]
) -> set[Node]:
    """Those of `nodes` that the user's patterns leave in float. One that names no layer may name a layer's input."""
    readers = network.readers()
    own = {node: _names(network, readers, node, constants) for node in nodes}
    read = {node: [*node.proto.input[:2], *node.inputs[:2]] for node in nodes}

    def matching(flag: str, pattern: str) -> set[Node]:
        wildcard = pattern.replace("[", "[[]")  # Brackets are common in names.
        for names in (own, read):
            if found := {node for node in nodes if any(fnmatchcase(name, wildcard) for name in names[node] if name)}:
                return found
        examples = ", ".join(repr(label(node)) for node in nodes[:3])
        raise CalibError(
            f"{flag} {pattern!r} matches no layer with weights, nor its tensors. The layers are {examples}..."
        )

    wanted = set[Node]().union(*(matching("--include", pattern) for pattern in include)) or set(nodes)
    return (set(nodes) - wanted).union(*(matching("--exclude", pattern) for pattern in exclude))


def _names(network: Network, readers: dict[str, list[Node]], node: Node, constants: set[str]) -> list[str]:
    names = [node.proto.name, node.proto.op_type, *node.proto.output, *node.outputs]
    names += [name for name in node.proto.input if name in constants]
    # A comparison shows a layer's error only after its bias and its Relu.
    while len(following := readers[node.outputs[0]]) == 1 and following[0].operator in ("Add", "Relu", "Clip"):
        node = following[0]
        if sum(name not in network.weights for name in node.reads) > 1:
            break
        names += node.outputs
    return names


def flaw(layer: Layer, observed: Mapping[str, Observed]) -> str:
    """Why a layer cannot be quantized; empty if it can."""
    if layer.weight.dtype != np.float32:
        return f"the weights are {layer.weight.dtype}, which has no quantized form"
    if not np.isfinite(layer.weight).all():
        return "the weights hold NaN or Inf"
    if layer.input not in observed:
        return "the input was not recorded, or never held a value"
    return (held := observed[layer.input].flaw) and f"the input holds {held}"


def disparities(network: Network, observed: Mapping[str, Observed]) -> dict[str, float]:
    """For each tensor that a Concat made, how many times its widest part outspans its narrowest."""
    found: dict[str, float] = {}
    for node in network.main.walk():
        if node.operator == "Concat":
            parts = [observed[name].extremes for name in node.inputs if name in observed]
            sizes = [size for low, high in parts if low < high and (size := max(-low, high))]
            own = max(sizes) / min(sizes) if sizes else 1.0
            found[node.outputs[0]] = max(own, *(found.get(name, 1.0) for name in node.inputs))
        elif node.operator in MOVING and node.inputs[0] in found:
            found[node.outputs[0]] = found[node.inputs[0]]
    return found


def pooled(network: Network) -> set[str]:
    """The tensors that come from global pooling alone. A sample gives each of their channels only one value."""
    found: set[str] = set()
    for node in network.main.walk():
        computed = [name for name in node.inputs if name and name not in network.weights]
        sources = computed[:1] if node.operator in MOVING else computed
        if node.operator in _POOLS or (sources and found.issuperset(sources)):
            found.update(node.outputs)
    return found
