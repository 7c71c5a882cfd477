"""A model's operations with use lists, so that each edit takes constant time."""

import math
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any

from onnx import NodeProto, helper

from calib.core.encoding import Array
from calib.exec.graph.load import Model
from calib.exec.graph.nodes import Graph, Index, Node
from calib.quant.graph.constant import Constant


def operation(operator: str, inputs: Sequence[str], output: str, name: str = "", **attributes: Any) -> Node:
    """A new operation with one output, in no graph yet."""
    return Node(helper.make_node(operator, [], [], name or output, **attributes), operator, list(inputs), [output])


OUTSIDE = operation("", [], "")
"""The reader of a graph's outputs, and of the tensors that are used in a subgraph that calib cannot enter."""


class ModelGraph:
    """The main graph and its bodies. Every tensor's name is unique through all of them.

    Change the connections only through the methods here, which keep the use lists true. Operations are put back into
    running order when they are next listed.
    """

    def __init__(self, model: Model, main: Graph, constants: dict[str, Constant], opsets: Mapping[str, int]) -> None:
        self.model = model
        """The file that it came from."""
        self.main, self.constants, self.opsets = main, constants, dict(opsets)
        self.aliases: dict[str, list[str]] = {}
        """For a tensor, the names in the user's file of others that had the same values, and were removed."""
        self.defaults: dict[str, Constant] = {}
        """The values of the inputs that a caller may leave out."""
        self.ir_version: int = model.proto.ir_version
        """The version of ONNX's format to write, unless the opsets need a later one."""
        self._taken: set[str] = set(constants)
        self._repeats: dict[str, int] = defaultdict(int)
        self.reindex()

    @classmethod
    def of(cls, index: Index) -> "ModelGraph":
        """From a model that was just read."""
        constants = {name: Constant.stored(tensor, index.model) for name, tensor in index.weights.items()}
        return cls(index.model, _copied(index.main, {}), constants, index.opsets)

    def copy(self) -> tuple["ModelGraph", dict[Node, Node]]:
        """One that can be rewritten without touching this, and each operation's twin in it."""
        self._sort()
        twins: dict[Node, Node] = {}
        copy = ModelGraph(self.model, _copied(self.main, twins), dict(self.constants), self.opsets)
        copy.aliases, copy.defaults = dict(self.aliases), self.defaults
        copy._taken |= self._taken
        return copy, twins

    # Questions

    def nodes(self) -> list[Node]:
        """Every operation at any depth in running order, each after those of its bodies."""
        self._sort()
        return list(self.main.walk())

    def graphs(self) -> list[Graph]:
        """The main graph, then every body."""
        return [self.main, *(body for node in self.nodes() for body in node.bodies.values())]

    def producer(self, name: str) -> Node | None:
        """None for an input or a constant."""
        return self._producers.get(name)

    def readers(self, name: str) -> list[Node]:
        """Each operation that reads a tensor, once. `OUTSIDE` may be among them."""
        return list(self._readers.get(name, ()))

    def only_reader(self, name: str) -> Node | None:
        """The operation that reads a tensor, if nothing else does and both lie in one graph."""
        readers = self._readers.get(name, {})
        reader = next(iter(readers)) if len(readers) == 1 else OUTSIDE
        return reader if reader is not OUTSIDE and self._homes[reader] is self.home(name) else None

    def home(self, item: str | Node) -> Graph:
        """The graph that holds an operation, or that defines a tensor."""
        if isinstance(item, Node):
            return self._homes[item]
        return self._homes[self._producers[item]] if item in self._producers else self._inputs.get(item, self.main)

    def value(self, name: str) -> Array | None:
        """A constant's values, or None for a tensor that is computed."""
        return self.constants[name].load() if name in self.constants else None

    def computed(self, node: Node) -> list[str]:
        """The inputs of an operation that are not constants."""
        return [name for name in node.inputs if name and name not in self.constants]

    def bounds(self, function: Node) -> tuple[float, float]:
        """Where a Relu, or a Clip whose other inputs are constants, cuts its input off."""
        low, high = (self.value(name) for name in (*function.inputs[1:], "", "")[:2])
        least = 0.0 if function.operator == "Relu" else -math.inf
        return least if low is None else float(low.item()), math.inf if high is None else float(high.item())

    # Edits

    def fresh(self, name: str) -> str:
        """Reserve a name like `name`."""
        found = name
        while found in self._taken:
            self._repeats[name] += 1
            found = f"{name}_{self._repeats[name]}"
        self._taken.add(found)
        return found

    def add_constant(self, name: str, values: Constant | Array) -> str:
        """Hold a new constant, and give the name that it got."""
        name = self.fresh(name)
        self.constants[name] = values if isinstance(values, Constant) else Constant.of(values)
        return name

    def add(self, node: Node, home: Graph) -> None:
        """Put an operation into a graph."""
        home.nodes.append(node)
        self._link(node, home)
        self._sorted = False

    def compute(self, operator: str, inputs: Sequence[str], name: str, home: Graph, **attributes: Any) -> str:
        """Add an operation whose output gets a fresh name like `name`, and give that name."""
        node = operation(operator, inputs, self.fresh(name), **attributes)
        self.add(node, home)
        return node.outputs[0]

    def round_trip(self, source: str, parameters: Sequence[str], name: str, home: Graph) -> str:
        """Add a Q/DQ pair whose tensors are named after `name`, and give its result."""
        integers = self.compute("QuantizeLinear", [source, *parameters], f"{name}_quantized", home)
        return self.compute("DequantizeLinear", [integers, *parameters], f"{name}_dequantized", home)

    def follow(self, node: Node, suffix: str, operator: str, others: Sequence[str] = (), **attributes: Any) -> Node:
        """Pass an operation's output through a new one, which takes over its name. The old one's gains `suffix`."""
        result = node.outputs[0]
        self.set_output(node, self.fresh(f"{result}_{suffix}"))
        added = operation(
            operator, [node.outputs[0], *others], result, self.fresh(f"{result}_{operator}"), **attributes
        )
        self.add(added, self._homes[node])
        return added

    def remove(self, node: Node) -> None:
        """Take out an operation that has no bodies."""
        self.set_inputs(node, [])
        del self._homes[node]
        for name in node.outputs:
            if self._producers.get(name) is node:
                del self._producers[name]
        self._sorted = False

    def set_inputs(self, node: Node, names: Sequence[str]) -> None:
        """Replace all of an operation's inputs."""
        for name in set(node.inputs).difference(names):
            self._readers[name].pop(node, None)
        node.inputs = list(names)
        for name in names:
            self._readers[name][node] = None
        self._sorted = False

    def set_input(self, node: Node, position: int, name: str) -> None:
        """Replace or add one input. Optional inputs before it that were absent stay so."""
        names = node.inputs + [""] * (position + 1 - len(node.inputs))
        names[position] = name
        self.set_inputs(node, names)

    def reroute(self, old: str, new: str, readers: Iterable[Node]) -> None:
        """Make some operations read `new` in place of `old`."""
        for node in readers:
            self.set_inputs(node, [new if name == old else name for name in node.inputs])

    def set_output(self, node: Node, name: str, position: int = 0) -> None:
        """Rename an operation's output. Those who read the old name still read that."""
        if self._producers.get(node.outputs[position]) is node:
            del self._producers[node.outputs[position]]
        node.outputs[position], self._producers[name] = name, node
        self._sorted = False

    def prune(self) -> None:
        """Drop the operations and constants on which no output depends."""
        self._sort()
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
        self.constants = {name: constant for name, constant in self.constants.items() if name in needed}
        self.reindex()

    def reindex(self) -> None:
        """Rebuild the use lists, after the graphs' own lists were rewritten in running order."""
        self._producers: dict[str, Node] = {}
        self._readers: dict[str, dict[Node, None]] = defaultdict(dict)
        self._homes: dict[Node, Graph] = {}
        self._inputs: dict[str, Graph] = {}
        self._sorted = True
        for node in self.nodes():
            _note_captures(node)
        for graph in self.graphs():
            self._inputs.update(dict.fromkeys(graph.inputs, graph))
            self._taken.update(graph.inputs)
            for node in graph.nodes:
                self._link(node, graph)
            for name in graph.outputs:
                self._readers[name][OUTSIDE] = None

    def _link(self, node: Node, home: Graph) -> None:
        self._homes[node] = home
        self._taken.update(node.outputs)
        self._producers.update(dict.fromkeys(filter(None, node.outputs), node))
        for name in node.inputs:
            self._readers[name][node] = None
        for name in () if node.bodies else node.captures:
            self._readers[name][OUTSIDE] = None

    def _sort(self) -> None:
        if not self._sorted:
            self._sort_graph(self.main)
            self._sorted = True

    def _sort_graph(self, graph: Graph) -> None:
        """Move each operation that comes too late to just before its first reader, and keep the order otherwise."""
        ordered: list[Node] = []
        seen: set[Node] = set()
        for start in graph.nodes:
            if start in seen or start not in self._homes:
                continue
            seen.add(start)
            stack = [(start, self._needs(start))]
            while stack:
                sources = map(self._producers.get, stack[-1][1])
                source = next((n for n in sources if n and n not in seen and self._homes[n] is graph), None)
                if source:
                    seen.add(source)
                    stack.append((source, self._needs(source)))
                else:
                    ordered.append(stack.pop()[0])
        graph.nodes = ordered

    def _needs(self, node: Node) -> Iterator[str]:
        if node.bodies:
            for body in node.bodies.values():
                self._sort_graph(body)
            _note_captures(node)
        return iter(node.reads)


def _note_captures(node: Node) -> None:
    """List what a control-flow operation's bodies read from outside, constants included."""
    if bodies := list(node.bodies.values()):
        nodes = [inner for body in bodies for inner in body.nodes]
        defined = {*(name for body in bodies for name in body.inputs), *(name for n in nodes for name in n.outputs)}
        read = [*(name for inner in nodes for name in inner.reads), *(name for body in bodies for name in body.outputs)]
        node.captures = [name for name in dict.fromkeys(read) if name not in defined]


def replace_attributes(node: Node, **attributes: Any) -> None:
    """Like `set_attributes`, but none of the old ones stays."""
    set_attributes(node, **(dict.fromkeys(each.name for each in node.proto.attribute) | attributes))


def set_attributes(node: Node, **attributes: Any) -> None:
    """Set some of an operation's attributes, and remove those given as None. Copies of the graph keep the old ones."""
    old = node.proto
    kept = [attribute for attribute in old.attribute if attribute.name not in attributes]
    kept += [helper.make_attribute(name, value) for name, value in attributes.items() if value is not None]
    node.proto = NodeProto(op_type=old.op_type, name=old.name, input=old.input, output=old.output, attribute=kept)


def label(node: Node) -> str:
    """What the user's file calls an operation."""
    return node.proto.name or next(filter(None, (*node.proto.output, *node.outputs)))


def _copied(graph: Graph, twins: dict[Node, Node]) -> Graph:
    for node in graph.nodes:
        bodies = {role: _copied(body, twins) for role, body in node.bodies.items()}
        twins[node] = Node(node.proto, node.operator, [*node.inputs], [*node.outputs], bodies, node.captures)
    nodes = [twins[node] for node in graph.nodes]
    return Graph([*graph.inputs], [*graph.outputs], nodes, [], [*graph.input_types], [*graph.output_types])
