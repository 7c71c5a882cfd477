"""Work out ahead of time what does not depend on the data: constant operations, copies, and decided branches."""

from collections.abc import Mapping
from contextlib import suppress
from dataclasses import replace
from typing import Any

import numpy as np
from onnx import GraphProto, TypeProto, shape_inference

from calib.core.errors import CalibError
from calib.exec.graph import elements
from calib.exec.graph.nodes import Graph, Node
from calib.exec.run.runtime import Runtime
from calib.quant.network import OUTSIDE, Array, Network, operation
from calib.quant.running import Session

Shapes = dict[str, tuple[int | str | None, ...]]

_GROWTH = 1 << 16
"""A result that has this many more elements than its inputs is cheaper to compute than to store."""


def shapes(network: Network) -> Shapes:
    """The shape of each tensor whose rank is certain."""
    found: Shapes = {}

    def collect(graph: GraphProto) -> None:
        for info in (*graph.input, *graph.value_info):
            if info.type.HasField("tensor_type") and (shape := elements.shape(info.type)) is not None:
                found[info.name] = shape
        for node in graph.node:
            for attribute in node.attribute if node.op_type == "If" else ():
                collect(attribute.g)

    # What a file says of its outputs may be stale.
    bare = network.copy()
    for graph in bare.graphs():
        graph.output_types = [TypeProto()] * len(graph.outputs)
    proto = bare.skeleton()[0]
    proto.graph.ClearField("output")
    with suppress(shape_inference.InferenceError):
        collect(shape_inference.infer_shapes(proto, data_prop=True).graph)
    return found


def fold(network: Network, fixed: Mapping[str, Any]) -> set[str]:
    """Fold in place. `fixed` inputs serve only to decide an If; give the names of those that did."""
    deciding: set[str] = set()
    while True:
        branches = _count_branches(network)
        folder = _Folder(network, fixed if branches else {}, shapes(network) if branches else {})
        folder.graph(network.main)
        _bypass_copies(network)
        _share_weights(network)
        network.prune()
        deciding |= folder.deciding
        if _count_branches(network) == branches:
            return deciding


def _count_branches(network: Network) -> int:
    return sum(node.operator == "If" for node in network.main.walk())


class _Folder:
    def __init__(self, network: Network, fixed: Mapping[str, Any], known_shapes: Shapes) -> None:
        self.network, self.shapes = network, known_shapes
        self.assumed: dict[str, tuple[Array, set[str]]] = {name: (value, {name}) for name, value in fixed.items()}
        """What follows from fixed inputs or declared shapes, and from which inputs. Its operations stay."""
        self.measured: dict[str, tuple[int | str | None, ...]] = {}
        """The results of Shape operations."""
        self.deciding: set[str] = set()
        self.computed: dict[tuple[object, ...], list[Array]] = {}
        """So that the same work on the same weights, as in two branches, gives one array."""

    def value(self, name: str) -> Array | None:
        return self.assumed[name][0] if name in self.assumed else self.network.weights.get(name)

    def graph(self, graph: Graph) -> None:
        pending, graph.nodes = graph.nodes[::-1], []
        while pending:
            node = pending.pop()
            if node.operator == "If" and (condition := self.value(node.inputs[0])) is not None:
                body = node.bodies["then_branch" if condition.item() else "else_branch"]
                self.deciding |= self.sources(node)
                pending += [operation("Identity", [i], o) for i, o in zip(body.outputs, node.outputs, strict=True) if o]
                pending += body.nodes[::-1]
                continue
            for body in node.bodies.values():
                self.graph(body)
            results = self.evaluate(node)
            constant = self.network.weights.keys() >= set(node.reads)
            if results and constant and not set(node.outputs) & set(self.network.main.outputs):
                self.network.weights |= results
            else:
                self.assumed |= {name: (array, self.sources(node)) for name, array in results.items()}
                graph.nodes.append(node)

    def sources(self, node: Node) -> set[str]:
        return {source for name in node.inputs if name in self.assumed for source in self.assumed[name][1]}

    def evaluate(self, node: Node) -> dict[str, Array]:
        if node.random or node.bodies or node.captures or "." in node.operator or "uantizeLinear" in node.operator:
            return {}
        given = {name: array for name in node.reads if (array := self.value(name)) is not None}
        if not given.keys() >= set(node.reads) or not given:
            return self.evaluate_shape(node)
        if node.operator == "Identity":
            return {node.outputs[0]: given[node.inputs[0]]}
        outputs = list(filter(None, node.outputs))
        attributes = [each.SerializeToString() for each in node.proto.attribute]
        key = (node.operator, *attributes, *map(bool, node.outputs), *node.inputs)
        if key in self.computed:
            return dict(zip(outputs, self.computed[key], strict=True))
        alone = Graph([], outputs, [node], output_types=[TypeProto()] * len(outputs))
        try:
            results = Session(replace(self.network, main=alone, weights=given), Runtime(), optimize=False).run({})
        except CalibError:
            return {}  # It may lie in a branch that never runs, or give a type that NumPy lacks.
        if not all(isinstance(result, np.ndarray) for result in results.values()):
            return {}
        growth = sum(result.size for result in results.values()) - sum(array.size for array in given.values())
        if growth >= _GROWTH:
            return {}
        self.computed[key] = list(results.values())
        return results

    def evaluate_shape(self, node: Node) -> dict[str, Array]:
        """Exporters test ranks and sizes with If, to mimic PyTorch's squeeze."""
        source = node.inputs[0] if node.inputs else ""
        result: Any = None
        if node.operator == "Shape" and source in self.shapes:
            result = self.shapes[source][node.attribute("start", 0) : node.attribute("end")]
            self.measured[node.outputs[0]] = result
        elif node.operator == "Size" and source in self.measured:
            result = len(self.measured[source])
        elif node.operator == "Gather" and source in self.measured and (at := self.value(node.inputs[1])) is not None:
            with suppress(IndexError):
                result = np.array(self.measured[source], object)[at]
        sizes = np.array(result, object)
        certain = all(isinstance(size, int) and size > 0 for size in sizes.flat)
        return {node.outputs[0]: sizes.astype(np.int64)} if certain else {}


def _share_weights(network: Network) -> None:
    """Give each array one name, or it would be stored once for each."""
    first = {id(array): name for name, array in reversed(network.weights.items())}
    for node in network.main.walk():
        node.inputs = [first[id(network.weights[n])] if n in network.weights else n for n in node.inputs]


def _bypass_copies(network: Network) -> None:
    readers, producers = network.readers(), network.producers()
    sources: dict[str, str] = {}
    for node in list(network.main.walk()):
        node.inputs = [sources.get(name, name) for name in node.inputs]
        if node.operator == "Identity" or (node.operator == "Dropout" and not node.random):
            source, copy = node.inputs[0], node.outputs[0]
            sources[copy] = source
            network.origins[source] = [*network.origins.get(source, []), copy]
    for node in network.main.nodes:
        # An output keeps its name, so there it is the producer that changes.
        source = node.inputs[0] if node.operator == "Identity" else ""
        if OUTSIDE in readers[node.outputs[0]] and source in producers and readers[source] == [node]:
            outputs, copy = producers[source].outputs, node.outputs[0]
            if readers[copy] == [OUTSIDE]:
                outputs[outputs.index(source)], node.outputs[0] = copy, network.fresh(copy)
