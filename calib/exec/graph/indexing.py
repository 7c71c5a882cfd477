"""Walk a model once: give each tensor its key, inline the functions, and make names unique."""

import heapq
from collections import ChainMap
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field, replace

import numpy as np
from onnx import (
    AttributeProto,
    FunctionProto,
    GraphProto,
    NodeProto,
    SparseTensorProto,
    TensorProto,
    helper,
    numpy_helper,
)

from calib.core.catalog import SubgraphInfo
from calib.core.errors import CalibError
from calib.core.keys import Key
from calib.exec.graph import operators
from calib.exec.graph.load import Model
from calib.exec.graph.nodes import Entry, Graph, Index, Node

MAX_DEPTH = 100
MAX_NODES = 1_000_000
"""After inlining, by which a small file can grow without bound."""


def index(model: Model, position: int = 0) -> Index:
    """Take apart the model at `position` in its pipeline."""
    return _Indexer(model, position).index


@dataclass(frozen=True)
class _Scope:
    graph: Graph
    subgraph: int = -1
    depth: int = 0
    values: ChainMap[str, str] = field(default_factory=ChainMap)
    """From a name in the file to the unique name of that value."""
    attributes: dict[str, AttributeProto] = field(default_factory=dict)
    """The attributes of the function call that this scope lies in."""
    keys: dict[str, Key] = field(default_factory=dict)
    skipped: str = ""


class _Indexer:
    def __init__(self, model: Model, position: int) -> None:
        proto = model.proto
        self.index, self.position = Index(model), position
        self.taken = {"": 0}
        """The unique names given so far, numbered in order. A graph's own come before those of its bodies."""
        self.functions = {(function.domain, function.name, function.overload): function for function in proto.functions}
        self.sizes: dict[int, int] = {}
        if self.size(proto.graph.node, 0) > MAX_NODES:
            raise self.invalid(f"it has more than {MAX_NODES:,} operations, counting each call of a function")
        # As in ONNX Runtime, the model's version of a domain also serves its functions.
        for opsets in (*(function.opset_import for function in proto.functions), proto.opset_import):
            self.index.opsets.update({_domain(opset.domain): opset.version for opset in opsets})
        self.index.main = self.graph(proto.graph, _Scope(Graph()), -1, "main")
        self.index.producers = {value: node for node in self.index.main.walk() for value in node.outputs if value}

    def invalid(self, cause: str) -> CalibError:
        return CalibError(f"cannot run {self.index.model.path}: {cause}")

    def callee(self, node: NodeProto) -> FunctionProto | None:
        return self.functions.get((node.domain, node.op_type, node.overload)) if self.functions else None

    def size(self, nodes: Sequence[NodeProto], depth: int) -> int:
        if depth > MAX_DEPTH:
            raise self.invalid(f"its subgraphs and functions are recursive, or nest more than {MAX_DEPTH} deep")
        total = len(nodes)
        for node in nodes if self.functions else ():
            total += sum(self.size(body.node, depth + 1) for body in _bodies(node).values())
            if function := self.callee(node):
                if id(function) not in self.sizes:
                    self.sizes[id(function)] = self.size(function.node, depth + 1)
                total += self.sizes[id(function)]
        return total

    def define(self, scope: _Scope, names: Iterable[str]) -> None:
        for name in names:
            if not isinstance(name, str) or "\0" in name:
                raise self.invalid(f"the tensor name {name!r} is not text")
            if name and name not in scope.values.maps[0]:
                value = name
                while value in self.taken:
                    value = f"{value}#{len(self.taken)}"
                self.taken[value] = len(self.taken)
                scope.values[name] = value

    def look_up(self, scope: _Scope, names: Iterable[str]) -> list[str]:
        try:
            return [scope.values[name] if name else "" for name in names]
        except KeyError as error:
            raise self.invalid(f"nothing defines the tensor {error}") from None

    def enter(self, outer: _Scope, operation: int, role: str, name: str) -> _Scope:
        number = len(self.index.subgraphs)
        self.index.subgraphs.append(SubgraphInfo(self.position, number, outer.subgraph, operation, role, str(name)))
        outer.graph.subgraphs.append(number)
        if outer.depth > MAX_DEPTH:
            raise self.invalid(f"its subgraphs and functions nest more than {MAX_DEPTH} deep")
        return replace(outer, subgraph=number, depth=outer.depth + 1, values=outer.values.new_child(), keys={})

    def note(self, scope: _Scope, kind: str, place: tuple[int, int], name: str, operator: str = "") -> None:
        key = scope.keys[name] = Key(kind, self.position, scope.subgraph, *place)
        [value] = self.look_up(scope, [name])
        if value:
            self.index.entries.append(Entry(key, name, operator, value, scope.graph, scope.skipped))

    def contents(
        self, scope: _Scope, inputs: Sequence[str], nodes: Sequence[NodeProto], outputs: Sequence[str]
    ) -> None:
        results = [name for node in nodes for name in node.output if name]
        if len({*results, *inputs}) != len(results) + len(inputs):
            raise self.invalid(f"two tensors of subgraph {scope.subgraph} have the same name")
        self.define(scope, results)
        for position, name in enumerate(inputs):
            self.note(scope, "inputs", (position, 0), name)
        for position, node in enumerate(nodes):
            self.node(scope, position, _bind(node, scope.attributes))
        for position, name in enumerate(outputs):
            if name not in scope.keys:
                self.note(scope, "outputs", (position, 0), name)
            self.index.outputs[self.position, scope.subgraph, position] = scope.keys[name]

    def graph(self, proto: GraphProto, outer: _Scope, operation: int, role: str) -> Graph:
        graph = Graph(input_types=[i.type for i in proto.input], output_types=[o.type for o in proto.output])
        scope = self.enter(replace(outer, graph=graph), operation, role, proto.name)
        weights = {tensor.name: tensor for tensor in proto.initializer}
        weights.update({sparse.values.name: _dense(sparse) for sparse in proto.sparse_initializer})
        # Old files list a body's initializers among its inputs, though nothing can be passed to them.
        inputs = [i.name for i in proto.input if role == "main" or i.name not in weights]
        outputs = [output.name for output in proto.output]
        first_own = len(self.taken)
        self.define(scope, [*inputs, *weights])
        self.index.weights.update({scope.values[name]: tensor for name, tensor in weights.items() if name})
        self.contents(scope, inputs, proto.node, outputs)
        graph.inputs, graph.outputs = self.look_up(scope, inputs), self.look_up(scope, outputs)
        graph.nodes = self.running_order(graph.nodes)
        used = dict.fromkeys([*(value for node in graph.nodes for value in node.reads), *graph.outputs])
        graph.captures = [value for value in used if self.taken[value] < first_own]
        return graph

    def node(self, scope: _Scope, position: int, proto: NodeProto) -> None:
        operator = operators.name(proto.domain, proto.op_type)
        node = Node(proto, operator, self.look_up(scope, proto.input), self.look_up(scope, proto.output))
        if operator == "Dropout" and self.is_false(node.inputs[2:]):
            del node.inputs[2:]  # It is not training, so it is not random.
        if function := self.callee(proto):
            self.call(scope, position, node, function)
        elif operator == "Constant" and len(proto.attribute) == 1:
            self.index.weights[node.outputs[0]] = _constant(proto.attribute[0])
        else:
            self.subgraphs(scope, position, node)
            scope.graph.nodes.append(node)
        for output, name in enumerate(proto.output):
            if name:
                self.note(scope, "ops", (position, output), name, proto.op_type)

    def is_false(self, values: list[str]) -> bool:
        fed = (input_.name for input_ in self.index.model.proto.graph.input)
        weight = self.index.weights.get(values[0]) if values and values[0] not in fed else None
        return weight is not None and not weight.external_data and not numpy_helper.to_array(weight).any()

    def subgraphs(self, scope: _Scope, position: int, node: Node) -> None:
        protos = _bodies(node.proto)
        if not protos:
            return
        batched_scan = node.operator == "Scan" and self.index.opsets[""] < 9
        opaque = node.operator not in operators.CONTROL_FLOW or batched_scan
        if opaque:
            operator = "Scan before opset 9" if batched_scan else node.operator
            scope = replace(scope, skipped=f"it lies inside {operator}, which only ONNX Runtime can run")
        bodies = {role: self.graph(proto, scope, position, role) for role, proto in protos.items()}
        node.captures = list(dict.fromkeys(value for body in bodies.values() for value in body.captures))
        if opaque:
            node.proto = _renamed(node.proto, dict(scope.values))
        else:
            node.bodies = bodies

    def call(self, outer: _Scope, position: int, node: Node, function: FunctionProto) -> None:
        attributes = {attribute.name: attribute for attribute in (*function.attribute_proto, *node.proto.attribute)}
        values = ChainMap(dict.fromkeys(function.input, "") | dict(zip(function.input, node.inputs, strict=False)))
        scope = replace(self.enter(outer, position, "function", function.name), values=values, attributes=attributes)
        for name, value in zip(function.output, node.outputs, strict=False):
            if value and name in values:
                copy = helper.make_node("Identity", [], [])
                outer.graph.nodes.append(Node(copy, "Identity", [values[name]], [value]))
            elif value:
                values[name] = value
        self.contents(scope, function.input, function.node, function.output)

    def running_order(self, nodes: list[Node]) -> list[Node]:
        """The file's order wherever it can run. ONNX Runtime takes unsorted graphs too."""
        producer = {value: position for position, node in enumerate(nodes) for value in node.outputs}
        waiting = [{producer[value] for value in node.reads if value in producer} for node in nodes]
        consumers: list[list[int]] = [[] for _ in nodes]
        for position, sources in enumerate(waiting):
            for source in sources:
                consumers[source].append(position)
        ready, order = [position for position, sources in enumerate(waiting) if not sources], []
        while ready:
            done = heapq.heappop(ready)
            order.append(nodes[done])
            for consumer in consumers[done]:
                waiting[consumer].remove(done)
                if not waiting[consumer]:
                    heapq.heappush(ready, consumer)
        if len(order) < len(nodes):
            raise self.invalid("its operations form a cycle")
        return order


def _domain(name: str) -> str:
    return "" if name == "ai.onnx" else name


def _bodies(node: NodeProto) -> dict[str, GraphProto]:
    found = [attribute for attribute in node.attribute if attribute.type == AttributeProto.GRAPH]
    return {attribute.name: attribute.g for attribute in sorted(found, key=lambda a: a.name != "then_branch")}


def _bind(node: NodeProto, attributes: dict[str, AttributeProto]) -> NodeProto:
    """Replace references to a function's attributes by their values at this call."""
    if not any(attribute.ref_attr_name for attribute in node.attribute):
        return node
    bound = helper.make_node(node.op_type, node.input, node.output, node.name, domain=node.domain)
    bound.overload = node.overload
    for attribute in node.attribute:
        if value := attributes.get(attribute.ref_attr_name) if attribute.ref_attr_name else attribute:
            bound.attribute.append(value)
            bound.attribute[-1].name = attribute.name
    return bound


def _renamed(node: NodeProto, values: dict[str, str]) -> NodeProto:
    """A copy of a node whose subgraphs call outer values by our names."""

    def rename(holder: NodeProto, outer: dict[str, str]) -> None:
        for body in _bodies(holder).values():
            own = {value.name for value in body.input} | {weight.name for weight in body.initializer}
            own.update(name for inner in body.node for name in inner.output)
            visible = {name: value for name, value in outer.items() if name not in own}
            for inner in body.node:
                inner.input[:] = [visible.get(name, name) for name in inner.input]
                rename(inner, visible)

    copy = NodeProto()
    copy.CopyFrom(node)
    rename(copy, values)
    return copy


def _constant(attribute: AttributeProto) -> TensorProto:
    value = helper.get_attribute_value(attribute)
    if isinstance(value, TensorProto):
        return value
    if isinstance(value, SparseTensorProto):
        return _dense(value)
    dtype = np.float32 if "float" in attribute.name else np.int64 if "int" in attribute.name else object
    return numpy_helper.from_array(np.array(value, dtype))


def _dense(sparse: SparseTensorProto) -> TensorProto:
    values, indices = numpy_helper.to_array(sparse.values), numpy_helper.to_array(sparse.indices)
    dense = np.zeros(tuple(sparse.dims), values.dtype)
    dense[tuple(indices.T) if indices.ndim == 2 else np.unravel_index(indices, dense.shape)] = values
    return numpy_helper.from_array(dense)
