"""Find the tensors that a float model and its quantized form share, and the nodes that lie between them."""

from collections import defaultdict
from collections.abc import Container, Iterable, Mapping, Sequence
from typing import Any

from onnx import helper

from calib.core.dataset import Feed
from calib.core.errors import CalibError
from calib.exec.graph import elements, fragment, inference, operators
from calib.exec.graph.nodes import Graph, Index, Node
from calib.exec.run.runtime import Runtime


class FlatGraph:
    """A model as one list of nodes, with each If replaced by the branch that the first of `feeds` takes."""

    def __init__(self, index: Index, runtime: Runtime, feeds: Mapping[int, Feed]) -> None:
        self.index, self._runtime = index, runtime
        self.types, self.constants = (
            inference.types(index, runtime),
            index.constants(frozenset().union(*feeds.values())),
        )
        self.feeds = dict(feeds)
        """Those that take the chosen branches."""
        self.nodes: list[Node] = []
        self.producers: dict[str, Node] = {}
        self.readers: dict[str, list[Node]] = defaultdict(list)
        self._order: dict[Node, int] = {}
        self._add(index.main)

    def is_activation(self, value: str) -> bool:
        """Whether a value is a float tensor that is computed from the inputs."""
        computed = value in self.producers and value not in self.constants
        return computed and self.types[value].tensor_type.elem_type in elements.NATIVE_FLOATS

    def between(self, known: Container[str], outputs: Iterable[str]) -> list[Node]:
        """The nodes that compute `outputs` from the `known` values, in running order."""
        found: set[Node] = set()
        waiting = list(outputs)
        while waiting:
            node = self.producers.get(value := waiting.pop())
            if node and node not in found and value not in known:
                found.add(node)
                waiting += node.reads
        return sorted(found, key=self._order.__getitem__)

    def inputs_of(self, nodes: Sequence[Node]) -> list[str]:
        """The values that some nodes read from outside, apart from weights."""
        own = {value for node in nodes for value in node.outputs}
        reads = dict.fromkeys(value for node in nodes for value in node.reads)
        return [v for v in reads if v not in own and not (v in self.index.weights and v in self.constants)]

    def open(self, nodes: Sequence[Node], outputs: Sequence[str]) -> "Subprogram":
        """Some nodes, ready to run."""
        inputs = self.inputs_of(nodes)
        proto = fragment.write(self.index, nodes, {value: elements.shapeless(self.types[value]) for value in inputs})
        proto.graph.output.extend(map(helper.make_empty_tensor_value_info, outputs))
        proto.functions.extend(self.index.model.proto.functions if any(node.bodies for node in nodes) else ())
        return Subprogram(self._runtime.open(self.index.model, proto), inputs, list(outputs))

    def _add(self, graph: Graph) -> None:
        for node in graph.nodes:
            if node.operator != "If" or not node.bodies or node.inputs[0] in self.index.weights:
                self._append(node)
                continue
            branch = node.bodies["then_branch" if self._decide(node.inputs[0]) else "else_branch"]
            self._add(branch)
            for inner, outer in zip(branch.outputs, node.outputs, strict=True):
                self._append(Node(helper.make_node("Identity", [], []), "Identity", [inner], [outer]))

    def _append(self, node: Node) -> None:
        self._order[node] = len(self.nodes)
        self.nodes.append(node)
        self.producers.update({value: node for value in node.outputs if value})
        for value in node.reads:
            self.readers[value].append(node)

    def _decide(self, condition: str) -> bool:
        program = self.open(nodes, [condition]) if (nodes := self.between((), [condition])) else None
        outcomes = {key: bool((program.run(feed) if program else feed)[condition]) for key, feed in self.feeds.items()}
        first = next(iter(outcomes.values()))
        self.feeds = {key: feed for key, feed in self.feeds.items() if outcomes[key] == first}
        return first


class Subprogram:
    """A session for some of a model's nodes."""

    def __init__(self, session: Any, inputs: list[str], outputs: list[str]) -> None:
        self._session, self.inputs, self.outputs = session, inputs, outputs

    def run(self, values: Mapping[str, Any]) -> dict[str, Any]:
        """Give the outputs by name."""
        try:
            results = self._session.run(None, {name: values.get(name) for name in self.inputs})
        except Exception as error:  # ONNX Runtime's errors have no common base.
            raise CalibError(f"the part that computes {self.outputs[0]!r} fails on its own: {error}") from error
        return dict(zip(self.outputs, results, strict=True))


def shared_tensors(reference: FlatGraph, quantized: FlatGraph, outputs: Sequence[str]) -> dict[str, str]:
    """For values of the quantized model, the float model's tensor that each stands for.

    Tensors are paired by name. The result of a Q/DQ pair stands for the tensor that it rounds.
    """
    found = {name: name for name in quantized.index.main.inputs if name in reference.index.main.inputs}
    found |= {name: name for name in outputs}
    for node in quantized.nodes:
        for value in filter(quantized.is_activation, node.outputs):
            if value in found:
                continue
            if reference.is_activation(value):
                found[value] = _before_dropped_clamp(reference, quantized, value)
            elif (source := _rounded_value(quantized, node)) in found:
                found[value] = _after_dropped_clamp(reference, quantized, found[source], value)
    return found


def _rounded_value(graph: FlatGraph, node: Node) -> str:
    """For a DequantizeLinear, what the QuantizeLinear before it reads, or else its own integer input."""
    if node.proto.op_type != "DequantizeLinear":
        return ""
    source = graph.producers.get(node.inputs[0])
    return source.inputs[0] if source and source.proto.op_type == "QuantizeLinear" else node.inputs[0]


def _before_dropped_clamp(reference: FlatGraph, quantized: FlatGraph, value: str) -> str:
    """ONNX Runtime's quantizer gives a dropped Relu's name to the tensor before it."""
    ours, theirs = reference.producers[value], quantized.producers[value]
    only_rounded = all(reader.proto.op_type == "QuantizeLinear" for reader in quantized.readers[value])
    kept = (*operators.CLAMPS, "Max", "Min", "DequantizeLinear", "FusedConv", "FusedGemm")
    dropped = ours.operator in operators.CLAMPS and theirs.proto.op_type not in kept and only_rounded
    return ours.inputs[0] if dropped else value


def _after_dropped_clamp(reference: FlatGraph, quantized: FlatGraph, tensor: str, rounded: str) -> str:
    """A quantizer may drop a Relu or a Clip, as the rounding clamps too. It then stands for the clamp's result."""
    readers = reference.readers[tensor]
    kept = any(reader.operator in operators.CLAMPS for reader in quantized.readers[rounded])
    return (
        readers[0].outputs[0] if len(readers) == 1 and readers[0].operator in operators.CLAMPS and not kept else tensor
    )
