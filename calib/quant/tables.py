"""Weights that are stored as integers, though no integer kernel uses them: embedding tables and recurrent layers."""

from collections.abc import Container
from typing import NamedTuple

import numpy as np

from calib.exec.graph.nodes import Node
from calib.quant.network import Array, Network, operation

_RECURRENT = {"LSTM", "GRU", "RNN"}
_LEAST_SIDE = 16
"""In a table with fewer rows or columns, the scales would take back much of the saving."""


class Stored(NamedTuple):
    """One input of an operation, with a scale for each position along `axis`."""

    node: Node
    position: int
    axis: int


def find(network: Network) -> list[Node]:
    """The operations that have such weights."""
    return [node for node in network.main.walk() if _positions(network, node)]


def prepare(network: Network, outputs: Container[str]) -> list[Stored]:
    """Give those operations weights of their own. A table's rows are brought to one size, and restored after lookup."""
    stored: list[Stored] = []
    owned: dict[str, tuple[str, str]] = {}
    for node in find(network):
        for position in _positions(network, node) if any(name in outputs for name in node.outputs) else ():
            name = node.inputs[position]
            if name not in owned:
                weight, sizes = network.weights[name], ""
                if node.operator == "Gather":
                    rows = _row_sizes(weight)
                    weight, sizes = weight / rows, network.add_weight(f"{name}_row_sizes", rows)
                owned[name] = network.add_weight(name, weight), sizes
            node.inputs[position], sizes = owned[name]
            stored.append(Stored(node, position, 1))
            if sizes:
                result = node.outputs[0]
                node.outputs[0], picked = network.fresh(f"{result}_rows"), network.fresh(f"{result}_sizes")
                network.insert(operation("Mul", [node.outputs[0], picked], result))
                graph = next(graph for graph in network.graphs() if node in graph.nodes)
                graph.nodes.insert(graph.nodes.index(node), operation("Gather", [sizes, node.inputs[1]], picked))
    return stored


def look_up_first(network: Network) -> None:
    """Move each table's DequantizeLinear behind its Gather. The runtime would convert the whole table on every run."""
    producers = network.producers()
    for node in list(network.main.walk()):
        source = producers.get(node.inputs[0]) if node.operator == "Gather" else None
        if source and source.operator == "DequantizeLinear" and source.inputs[0] in network.weights:
            result = node.outputs[0]
            node.inputs[0], node.outputs[0] = source.inputs[0], network.fresh(f"{result}_quantized")
            network.insert(operation("DequantizeLinear", [node.outputs[0], *source.inputs[1:]], result, axis=-1))


def _positions(network: Network, node: Node) -> list[int]:
    def plain(position: int) -> bool:
        weight = network.weights.get(node.inputs[position])
        return weight is not None and weight.dtype == np.float32 and bool(np.isfinite(weight).all())

    if node.operator == "Gather" and node.inputs[0] in network.weights and not node.attribute("axis"):
        shape = network.weights[node.inputs[0]].shape
        return [0] if len(shape) == 2 and min(shape) >= _LEAST_SIDE and plain(0) else []
    return [position for position in (1, 2) if plain(position)] if node.operator in _RECURRENT else []


def _row_sizes(table: Array) -> Array:
    """Against each column's typical size, so that a column that is large in every row does not decide."""
    columns = np.abs(table[:: -(-len(table) // 4096)]).mean(axis=0)
    columns = columns.clip(columns.mean() / 16 or 1)
    blocks = np.array_split(table, -(-table.size // (1 << 20)))
    sizes = np.concatenate([(np.abs(block) / columns).max(axis=1, keepdims=True) for block in blocks])
    return np.where(sizes > 0, sizes, np.float32(1))
