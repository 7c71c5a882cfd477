"""A model as the executor sees it: functions inlined, nodes in running order, and one unique name for each value."""

from collections.abc import Iterator
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, NamedTuple

from onnx import NodeProto, TensorProto, TypeProto, helper

from calib.core.catalog import SubgraphInfo
from calib.core.keys import Key
from calib.exec.graph import operators
from calib.exec.graph.load import Model, byte_size


@dataclass(eq=False)
class Node:
    """An operation. `proto` gives its operator and attributes; its names are superseded by those here."""

    proto: NodeProto
    operator: str
    """With its domain in front, unless that is ONNX's own."""
    inputs: list[str]
    outputs: list[str]
    bodies: dict[str, "Graph"] = field(default_factory=dict)
    """By attribute, for control flow that the executor runs itself."""
    captures: list[str] = field(default_factory=list)
    """The outer values that its subgraphs use."""

    @property
    def reads(self) -> list[str]:
        """Every value that must exist before it runs."""
        return [value for value in self.inputs if value] + self.captures

    @property
    def random(self) -> bool:
        """Whether equal inputs may give different outputs."""
        return self.operator in operators.RANDOM or (self.operator == "Dropout" and any(self.inputs[2:]))

    def attribute(self, name: str, default: Any = None) -> Any:
        """The value of an attribute."""
        return next((helper.get_attribute_value(a) for a in self.proto.attribute if a.name == name), default)


@dataclass(eq=False)
class Graph:
    """The main graph or a body, with the functions that it calls."""

    inputs: list[str] = field(default_factory=list)
    outputs: list[str] = field(default_factory=list)
    nodes: list[Node] = field(default_factory=list)
    captures: list[str] = field(default_factory=list)
    input_types: list[TypeProto] = field(default_factory=list)
    """As the file declares them, like `output_types`: they may be missing or stale."""
    output_types: list[TypeProto] = field(default_factory=list)
    subgraphs: list[int] = field(default_factory=list)
    """The numbers of the subgraphs that run when this does: its own, and those of its function calls."""

    def walk(self) -> Iterator[Node]:
        """Every node at any depth, each after the nodes of its bodies."""
        for node in self.nodes:
            for body in node.bodies.values():
                yield from body.walk()
            yield node


class Entry(NamedTuple):
    """A tensor of the user's file. Several share a value where one is passed to or returned from a function."""

    key: Key
    name: str
    operator: str
    value: str
    graph: Graph
    skipped: str


@dataclass(eq=False)
class Index:
    """One model, taken apart."""

    model: Model
    main: Graph = field(default_factory=Graph)
    weights: dict[str, TensorProto] = field(default_factory=dict)
    """Initializers and Constant nodes, at any depth."""
    producers: dict[str, Node] = field(default_factory=dict)
    entries: list[Entry] = field(default_factory=list)
    outputs: dict[tuple[int, int, int], Key] = field(default_factory=dict)
    subgraphs: list[SubgraphInfo] = field(default_factory=list)
    opsets: dict[str, int] = field(default_factory=dict)

    @cached_property
    def weight_bytes(self) -> int:
        """The size of all the weights."""
        return sum(map(byte_size, self.weights.values()))

    def constants(self, overridden: frozenset[str] = frozenset()) -> set[str]:
        """The values that are the same on every run, when samples supply the initializers in `overridden`."""
        constants = set(self.weights) - overridden
        for node in self.main.walk():
            # Nothing is known of an operator from another domain: it may be random, or keep state.
            pure = "." not in node.operator and not node.random and not node.bodies
            if pure and node.reads and constants.issuperset(node.reads):
                constants.update(filter(None, node.outputs))
        return constants
