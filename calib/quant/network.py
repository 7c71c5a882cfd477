"""A model in a form that is cheap to copy and to rewrite: operations in running order, and weights as arrays."""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from itertools import count
from typing import Any

import numpy as np
from numpy.typing import NDArray
from onnx import GraphProto, ModelProto, TensorProto, TypeProto, ValueInfoProto, helper, numpy_helper

from calib.exec.graph.load import SMALL_BYTES, Model, extent
from calib.exec.graph.nodes import Graph, Index, Node

Array = NDArray[Any]


@dataclass(eq=False)
class Network:
    """Every name is unique through all subgraphs. Arrays and protos are shared by copies, and so never written to."""

    model: Model
    """The file that it came from."""
    main: Graph
    weights: dict[str, Array]
    opsets: dict[str, int]
    origins: dict[str, list[str]] = field(default_factory=dict)
    """For a tensor that replaced copies of itself, their names."""
    taken: set[str] = field(default_factory=set)

    @classmethod
    def of(cls, index: Index) -> "Network":
        """Load the weights. An input that has an initializer becomes a weight."""
        weights = {name: _read(tensor, index.model) for name, tensor in index.weights.items()}
        network = cls(index.model, _copy(index.main), weights, dict(index.opsets))
        network.taken = {*weights, *(entry.value for entry in index.entries)}
        return network

    def copy(self) -> "Network":
        """One that can be rewritten without touching this."""
        return replace(self, main=_copy(self.main), weights=dict(self.weights), taken=set(self.taken))

    def fresh(self, name: str) -> str:
        """Reserve a name like `name`."""
        found = next(n for n in (f"{name}_{i}" if i else name for i in count()) if n not in self.taken)
        self.taken.add(found)
        return found

    def add_weight(self, name: str, array: Array) -> str:
        """Hold a new weight, and give the name that it got."""
        name = self.fresh(name)
        self.weights[name] = array
        return name

    def graphs(self) -> Iterator[Graph]:
        """The main graph, then every body."""
        yield self.main
        for node in self.main.walk():
            yield from node.bodies.values()

    def visible(self) -> list[str]:
        """The tensors of the main graph, which alone a session can give."""
        return [*self.main.inputs, *(name for node in self.main.nodes for name in node.outputs if name)]

    def producers(self) -> dict[str, Node]:
        """By tensor."""
        return {name: node for node in self.main.walk() for name in node.outputs if name}

    def readers(self) -> dict[str, list[Node]]:
        """By tensor, once for each use. To be a graph's output, or to be used in a body, is to be read by `OUTSIDE`."""
        readers: dict[str, list[Node]] = defaultdict(list)
        for graph in self.graphs():
            for node in graph.nodes:
                for name in node.inputs:
                    readers[name].append(node)
                for name in () if node.bodies else node.captures:
                    readers[name].append(OUTSIDE)
            for name in graph.outputs:
                readers[name].append(OUTSIDE)
        return readers

    def insert(self, *new: Node) -> None:
        """Put new operations right after the source of the first one's first input, in whichever graph that lies."""
        source = new[0].inputs[0]
        for graph in self.graphs():
            found = [at + 1 for at, node in enumerate(graph.nodes) if source in node.outputs]
            if found or source in graph.inputs:
                position = max(found, default=0)
                graph.nodes[position:position] = new
                return

    def prune(self) -> None:
        """Drop the operations and weights on which no output depends."""
        needed: set[str] = set()

        def keep(graph: Graph) -> None:
            needed.update(graph.outputs)
            kept = []
            for node in reversed(graph.nodes):
                if needed.intersection(filter(None, node.outputs)):
                    kept.append(node)
                    needed.update(node.inputs if node.bodies else node.reads)
                    for body in node.bodies.values():
                        keep(body)
            graph.nodes = kept[::-1]

        keep(self.main)
        self.weights = {name: array for name, array in self.weights.items() if name in needed}

    def skeleton(self) -> tuple[ModelProto, dict[str, Array]]:
        """The model with placeholders for its large weights, and those weights."""
        source = self.model.proto
        opsets = [helper.make_opsetid(domain, version) for domain, version in self.opsets.items()]
        version = max(source.ir_version, helper.find_min_ir_version_for(opsets, ignore_unknown=True))
        proto = ModelProto(ir_version=version, opset_import=opsets, metadata_props=source.metadata_props)
        proto.domain, proto.model_version, proto.doc_string = source.domain, source.model_version, source.doc_string
        proto.graph.CopyFrom(self._graph(self.main, source.graph.name or "main"))
        large = {n: a for n, a in self.weights.items() if a.nbytes > SMALL_BYTES and a.dtype.kind in "fiu"}
        for name, array in self.weights.items():
            if name in large:
                code = helper.np_dtype_to_tensor_dtype(array.dtype)
                tensor = proto.graph.initializer.add(name=name, data_type=code, dims=array.shape)
                tensor.data_location = TensorProto.EXTERNAL
                tensor.external_data.add(key="location", value="memory")
            else:
                proto.graph.initializer.append(numpy_helper.from_array(array, name))
        return proto, large

    def _graph(self, graph: Graph, name: str) -> GraphProto:
        names: set[str] = set()
        proto = GraphProto(name=name, input=_infos(graph.inputs, graph.input_types))
        for node in graph.nodes:
            # Node names repeat once functions are inlined, and ONNX Runtime refuses that.
            title = node.proto.name if node.proto.name not in names else ""
            names.add(title)
            domain, _, operator = node.operator.rpartition(".")
            written = proto.node.add(op_type=operator, domain=domain, name=title)
            written.input[:], written.output[:] = node.inputs, node.outputs
            written.attribute.extend(a for a in node.proto.attribute if a.name not in node.bodies)
            for role, body in node.bodies.items():
                written.attribute.append(helper.make_attribute(role, self._graph(body, role)))
        outputs = list(graph.outputs)
        if graph is not self.main:
            # A body must itself produce each of its outputs, once.
            own = {name for node in graph.nodes for name in node.outputs}
            for position, output in enumerate(outputs):
                if output not in own:
                    outputs[position] = self.fresh(output)
                    proto.node.add(op_type="Identity", input=[output], output=[outputs[position]])
                own.discard(output)
        proto.output.extend(_infos(outputs, graph.output_types))
        return proto


def operation(operator: str, inputs: Sequence[str], output: str, name: str = "", **attributes: Any) -> Node:
    """A new operation with one output."""
    return Node(helper.make_node(operator, [], [], name or output, **attributes), operator, list(inputs), [output])


def along(values: Array, axis: int, rank: int) -> Array:
    """A vector in the shape that broadcasts along `axis` of a tensor of `rank` axes."""
    return values.reshape(-1, *[1] * (rank - 1 - axis % rank)).astype(np.float32)


def peaks(array: Array, axis: int) -> Array:
    """The largest magnitude at each position of an axis."""
    others = tuple(each for each in range(array.ndim) if each != axis)
    return np.asarray(np.maximum(array.max(others), -array.min(others)))


OUTSIDE = operation("", [], "")


def _read(tensor: TensorProto, model: Model) -> Array:
    if tensor.data_location != TensorProto.EXTERNAL:
        return numpy_helper.to_array(tensor)
    name, offset, length = extent(tensor)
    content = np.fromfile(model.folder / name, np.uint8, length, offset=offset).tobytes()
    return numpy_helper.to_array(TensorProto(data_type=tensor.data_type, dims=tensor.dims, raw_data=content))


def _infos(names: Iterable[str], types: Iterable[TypeProto]) -> list[ValueInfoProto]:
    pairs = zip(names, types, strict=True)
    return [ValueInfoProto(name=name, type=type_ if type_.WhichOneof("value") else None) for name, type_ in pairs]


def _copy(graph: Graph) -> Graph:
    nodes = [
        Node(n.proto, n.operator, [*n.inputs], [*n.outputs], {r: _copy(b) for r, b in n.bodies.items()}, n.captures)
        for n in graph.nodes
    ]
    return Graph([*graph.inputs], [*graph.outputs], nodes, [], [*graph.input_types], [*graph.output_types])
