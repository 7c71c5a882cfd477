"""Work out ahead of time what does not depend on the data: constant operations, copies, and decided branches."""

from collections.abc import Mapping
from contextlib import suppress
from typing import Any

import numpy as np
from onnx import TensorProto, TypeProto

from calib.core.encoding import Array
from calib.core.errors import CalibError
from calib.exec.graph import operators
from calib.exec.graph.nodes import Graph, Node
from calib.exec.run.runtime import Runtime
from calib.quant.graph import proto
from calib.quant.graph.constant import Constant
from calib.quant.graph.model import OUTSIDE, ModelGraph, operation, set_attributes
from calib.quant.graph.proto import Shapes

_GROWTH = 1 << 16
"""A result that has this many more elements than its inputs is cheaper to compute than to store."""
_WEIGHT_GROWTH = 4
"""Weights are worth storing up to this many times the size of what they are made from, since they then shrink."""


def fold(graph: ModelGraph, fixed: Mapping[str, Any]) -> set[str]:
    """Fold in place. `fixed` inputs serve only to decide an If; give the names of those that did."""
    deciding: set[str] = set()
    _name_cast_types(graph)
    while True:
        branches = _count_branches(graph)
        folder = _Folder(graph, fixed if branches else {}, proto.shapes(graph) if branches else {})
        folder.fold(graph.main)
        graph.reindex()
        _share_constants(graph)
        _bypass_copies(graph)
        graph.prune()
        deciding |= folder.deciding
        if _count_branches(graph) == branches:
            return deciding


def _name_cast_types(graph: ModelGraph) -> None:
    """A CastLike of weights reads a computed tensor, though only for its type. As a Cast, it can be folded."""
    casts = [node for node in graph.nodes() if node.operator == "CastLike" and node.inputs[0] in graph.constants]
    types = proto.element_types(graph) if casts else {}
    for node in casts:
        if node.inputs[1] in types:
            node.operator = "Cast"
            set_attributes(node, to=types[node.inputs[1]])
            graph.set_inputs(node, node.inputs[:1])


def _count_branches(graph: ModelGraph) -> int:
    return sum(node.operator == "If" for node in graph.nodes())


class _Folder:
    """One walk over the graph, which drops each operation that it has worked out."""

    def __init__(self, graph: ModelGraph, fixed: Mapping[str, Any], shapes: Shapes) -> None:
        self.graph, self.shapes = graph, shapes
        self.assumed = {name: (Constant.of(np.asarray(value)), {name}) for name, value in fixed.items()}
        """What follows from fixed inputs or declared shapes, and from which inputs. Its operations stay."""
        self.measured: Shapes = {}
        """The results of Shape operations."""
        self.deciding: set[str] = set()
        self.results: dict[tuple[object, ...], list[Constant]] = {}
        """So that the same work on the same constants, as in two branches, gives one constant."""
        self.allowances = _allowances(graph)

    def known(self, name: str) -> Constant | None:
        return self.assumed[name][0] if name in self.assumed else self.graph.constants.get(name)

    def sources(self, node: Node) -> set[str]:
        return {source for name in node.inputs if name in self.assumed for source in self.assumed[name][1]}

    def fold(self, body: Graph) -> None:
        constants, pending, body.nodes = self.graph.constants, body.nodes[::-1], []
        while pending:
            node = pending.pop()
            if node.operator == "If" and node.bodies and (condition := self.known(node.inputs[0])) is not None:
                taken = node.bodies["then_branch" if condition.load().item() else "else_branch"]
                self.deciding |= self.sources(node)
                pairs = zip(taken.outputs, node.outputs, strict=True)
                pending += [operation("Identity", [inner], outer) for inner, outer in pairs if outer]
                pending += taken.nodes[::-1]
                continue
            for inner in node.bodies.values():
                self.fold(inner)
            results = self.evaluate(node)
            if (
                results
                and all(name in constants for name in node.reads)
                and results.keys().isdisjoint(self.graph.main.outputs)
            ):
                constants |= results
            else:
                self.assumed |= {name: (constant, self.sources(node)) for name, constant in results.items()}
                body.nodes.append(node)

    def evaluate(self, node: Node) -> dict[str, Constant]:
        if node.random or node.bodies or node.captures or "." in node.operator:
            return {}
        given = {name: constant for name in node.reads if (constant := self.known(name)) is not None}
        if not given or len(given) < len(set(node.reads)):
            return self.evaluate_shape(node)
        outputs = list(filter(None, node.outputs))
        attributes = [each.SerializeToString() for each in node.proto.attribute]
        key = (node.operator, *attributes, *map(bool, node.outputs), *(given.get(name) for name in node.inputs))
        if key not in self.results:
            self.results[key] = _lazily(node, given[node.reads[0]]) or self.run(node, given, outputs)
        return dict(zip(outputs, self.results[key], strict=False))

    def run(self, node: Node, given: dict[str, Constant], outputs: list[str]) -> list[Constant]:
        twin = Node(node.proto, node.operator, [*node.inputs], [*node.outputs])
        alone = Graph([], outputs, [twin], output_types=[TypeProto()] * len(outputs))
        try:
            model = proto.open_model(ModelGraph(self.graph.model, alone, given, self.graph.opsets), Runtime(), False)
            arrays = list(model.run({}).values())
        except CalibError:
            return []  # It may lie in a branch that never runs, or give a type that NumPy lacks.
        if not all(isinstance(array, np.ndarray) for array in arrays):
            return []
        most = max(_GROWTH + sum(each.size for each in given.values()), self.allowances.get(outputs[0], 0))
        # A result may be a view of the session's memory.
        return [Constant.of(array.copy()) for array in arrays] if sum(array.size for array in arrays) < most else []

    def evaluate_shape(self, node: Node) -> dict[str, Constant]:
        """Exporters test ranks and sizes with If, to mimic PyTorch's squeeze."""
        source = node.inputs[0] if node.inputs else ""
        result: Any = None
        if node.operator == "Shape" and source in self.shapes:
            result = self.shapes[source][node.attribute("start", 0) : node.attribute("end")]
            self.measured[node.outputs[0]] = result
        elif node.operator == "Size" and source in self.measured:
            result = len(self.measured[source])
        elif node.operator == "Gather" and source in self.measured and (at := self.known(node.inputs[1])) is not None:
            with suppress(IndexError):
                result = np.array(self.measured[source], object)[at.load()]
        sizes: Array = np.array(result, object)
        certain = all(isinstance(size, int) and size > 0 for size in sizes.flat)
        return {node.outputs[0]: Constant.of(sizes.astype(np.int64))} if certain else {}


def _lazily(node: Node, first: Constant) -> list[Constant]:
    """The result of the operations that exporters put on large weights, without reading those."""
    if node.operator == "Identity":
        return [first]
    if node.operator == "Transpose":
        return [first.transposed(node.attribute("perm") or range(first.ndim)[::-1])]
    if node.operator == "Cast" and node.attribute("to") == TensorProto.FLOAT and first.dtype.kind == "f":
        return [first if first.dtype == np.float32 else first.astype(np.float32)]
    return []


def _allowances(graph: ModelGraph) -> dict[str, int]:
    """For each step towards a layer's weights, as with an adapter that was not merged, how large its result may be."""
    made_from = {name: constant.size for name, constant in graph.constants.items()}
    nodes = graph.nodes()
    for node in nodes:
        if node.reads and all(name in made_from for name in node.reads):
            made_from |= dict.fromkeys(node.outputs, sum(made_from[name] for name in node.reads))
    allowances: dict[str, int] = {}
    for node in reversed(nodes):
        if node.outputs and node.outputs[0] in allowances:
            allowances |= dict.fromkeys(node.reads, allowances[node.outputs[0]])
        elif node.operator in operators.WEIGHTED and node.outputs[0] not in made_from:
            allowances |= {name: _WEIGHT_GROWTH * made_from[name] for name in node.inputs if name in made_from}
    return allowances


def _share_constants(graph: ModelGraph) -> None:
    """Give each constant one name, or it would be stored once for each."""
    first: dict[Constant, str] = {}
    for name, constant in graph.constants.items():
        if first.setdefault(constant, name) != name:
            graph.reroute(name, first[constant], [node for node in graph.readers(name) if node is not OUTSIDE])


def _bypass_copies(graph: ModelGraph) -> None:
    for node in graph.nodes():
        if node.operator != "Identity" and (node.operator != "Dropout" or node.random):
            continue
        source, copy = node.inputs[0], node.outputs[0]
        readers, producer = graph.readers(copy), graph.producer(source)
        same = [*graph.aliases.get(source, ()), *graph.aliases.get(copy, ())]
        if readers == [OUTSIDE] and producer and producer.outputs[0] == source and graph.only_reader(source) is node:
            if not any(map(graph.readers, filter(None, node.outputs[1:]))):
                # An output keeps its name, so here it is the producer that changes.
                graph.remove(node)
                graph.set_output(producer, copy)
                graph.aliases[copy] = [source, *same]
        else:
            graph.reroute(copy, source, [reader for reader in readers if reader is not OUTSIDE])
            graph.aliases[source] = [copy, *same]
