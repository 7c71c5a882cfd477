"""A model made ready to quantize, with what its dump says of it."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

from calib.core.errors import CalibError
from calib.exec.graph.nodes import Index, Node
from calib.exec.match.matching import Match
from calib.quant import folding, layers, preparing, selecting, tables
from calib.quant.folding import Shapes
from calib.quant.layers import Layer
from calib.quant.network import Network
from calib.quant.observed import Observed, observe
from calib.quant.targets import Target


@dataclass(frozen=True)
class Subject:
    """Every draft starts from this, and none changes it."""

    network: Network
    target: Target
    shapes: Shapes
    observed: dict[str, Observed]
    layers: list[Layer]
    """Those that can be quantized."""
    tables: set[str]
    """An output of each operation whose weights are only stored as integers."""
    refused: dict[Node, str]
    """Why each other operation that has weights stays in float."""
    total: int
    """How many weights all layers have, those that stay in float included."""
    notes: list[str]
    decided: dict[str, Any]
    """The fixed inputs by which an If was folded away."""

    @property
    def has_histograms(self) -> bool:
        """And per-channel ranges, which a dump holds or lacks with them."""
        return not any(known.tensors[0].dump.minmax_only for known in self.observed.values())

    @cached_property
    def fusable(self) -> set[str]:
        """The layers whose input a runtime may see as a matrix: all but those with more axes and an open size."""

        def is_open(name: str) -> bool:
            return not all(isinstance(size, int) for size in self.shapes.get(name, ()))

        varies = any(map(is_open, self.network.main.inputs))
        spared = {name for name, shape in self.shapes.items() if varies and len(shape) > 2 and is_open(name)}
        return {layer.name for layer in self.layers if layer.input not in spared}

    @cached_property
    def usable(self) -> set[str]:
        """The tensors that can have a range."""
        return {name for name, known in self.observed.items() if not known.flaw}


def study(
    index: Index,
    match: Match,
    target: Target,
    fixed: Mapping[str, Any],
    include: Sequence[str],
    exclude: Sequence[str],
) -> Subject:
    """Prepare a model, and sort its layers."""
    if any(node.operator.endswith(("QuantizeLinear", "Integer")) for node in index.main.walk()):
        raise CalibError(f"{index.model.path} is already quantized: start from the float model")
    network, notes, decided = preparing.prepare(index, fixed, target.opset)
    observed, found, stored = observe(network, index, match), layers.find(network), tables.find(network)
    nodes = [*(layer.node for layer in found), *stored]
    refused = dict.fromkeys(selecting.excluded(network, nodes, index.constants(), include, exclude), "as asked")
    refused = {layer.node: f"since {why}" for layer in found if (why := selecting.flaw(layer, observed))} | refused
    refused |= _unreachable(network, set(nodes))
    kept = [layer for layer in found if layer.node not in refused]
    layers.own_weights(network, kept)
    kept_tables = {max(node.outputs) for node in stored if node not in refused}
    refused = {node: refused[node] for node in network.main.walk() if node in refused}
    total = sum(layer.weight.size for layer in found)
    shapes = folding.shapes(network)
    return Subject(network, target, shapes, observed, kept, kept_tables, refused, total, notes, decided)


def _unreachable(network: Network, handled: set[Node]) -> dict[Node, str]:
    found = {}
    for node in network.main.walk():
        constants = [network.weights[name] for name in node.inputs if name in network.weights]
        matrices = any(array.dtype.kind == "f" and sum(size > 1 for size in array.shape) > 1 for array in constants)
        if not node.bodies and any(attribute.HasField("g") for attribute in node.proto.attribute):
            found[node] = f"since ONNX Runtime's quantizer cannot enter the subgraph of {node.operator}"
        elif node not in handled and matrices and (node.operator == "Einsum" or "." in node.operator):
            found[node] = f"since {node.operator} has no Q/DQ form"
    return found
