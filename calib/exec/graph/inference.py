"""Work out each value's type and size. What the file says of intermediate values is ignored, as it may be stale."""

import math
from collections.abc import Mapping, Sequence
from itertools import groupby
from typing import Any, Protocol

from onnx import ModelProto, TensorProto, TypeProto, helper, shape_inference

from calib.core.errors import CalibError
from calib.exec.graph import elements, fragment
from calib.exec.graph.load import Model
from calib.exec.graph.nodes import Graph, Index, Node

Types = dict[str, TypeProto]
Shape = tuple[int, ...]


class Opener(Protocol):
    """What opens ONNX Runtime's sessions: `calib.exec.run.runtime.Runtime`."""

    def open(self, model: Model, proto: ModelProto, optimize: bool = True) -> Any:
        """A session of `proto`, which is a part of `model`."""


def types(index: Index, runtime: Opener) -> Types:
    """The type of every value that the executor can see, with as much of its shape as is certain."""
    known = {value: helper.make_tensor_type_proto(w.data_type, w.dims) for value, w in index.weights.items()}
    for value, declared in zip(index.main.inputs, index.main.input_types, strict=True):
        if declared.WhichOneof("value"):
            known[value] = declared
        elif value not in known:
            raise CalibError(f"cannot run {index.model.path}: its input {value!r} has no type")
    _graph(index, runtime, index.main, known)
    return known


def sizes(index: Index, nodes: Sequence[Node], known: Types, shapes: Mapping[str, Shape]) -> dict[str, int]:
    """Estimate the bytes of every value that `nodes` touch, when the values in `shapes` have those shapes."""
    given = {value: helper.make_tensor_type_proto(elements.element(known[value]), shapes[value]) for value in shapes}
    plain = [node for node in nodes if not node.bodies]
    inputs = outside(index, plain, known)
    inferred = known | given | _infer(index, plain, {value: given.get(value, inputs[value]) for value in inputs})
    constants = index.constants()
    found: dict[str, int] = {}

    def measure(value: str, otherwise: int) -> int:
        shape = elements.shape(inferred[value])
        known_sizes = [size for size in shape or () if isinstance(size, int)]
        size = math.prod(known_sizes) * elements.dtype(elements.element(inferred[value])).itemsize
        return size if shape is not None and len(known_sizes) == len(shape) else max(size, otherwise)

    for node in nodes:
        found.update({value: measure(value, 0) for value in node.reads if value not in found})
        # Where a shape depends on data, the best guess is that the result is as large as what it is made from.
        largest = max((found[value] for value in node.reads if value not in constants), default=0)
        found.update({value: measure(value, largest) for value in node.outputs if value})
    return found


def _graph(index: Index, runtime: Opener, graph: Graph, known: Types) -> None:
    for controls, group in groupby(graph.nodes, lambda node: bool(node.bodies)):
        nodes = list(group)
        if controls:
            for node in nodes:
                _control(index, runtime, node, known)
            continue
        inputs = outside(index, nodes, known)
        known.update(_infer(index, nodes, inputs))
        if unknown := [value for node in nodes for value in node.outputs if value and value not in known]:
            # Only ONNX Runtime knows its contrib operators, and those of custom libraries.
            proto = fragment.write(index, nodes, inputs)
            proto.graph.output.extend(helper.make_empty_tensor_value_info(value) for value in unknown)
            for output in runtime.open(index.model, proto, optimize=False).get_outputs():
                known[output.name] = elements.parse(output.type)


def outside(index: Index, nodes: Sequence[Node], known: Types) -> Types:
    """The values that `nodes` need as inputs if they are to be a model of their own."""
    produced = {value for node in nodes for value in node.outputs}
    reads = (value for node in nodes for value in node.reads if value not in produced)
    # A sample may override an initializer that is also an input, so its value must not decide a shape.
    overridable = set(index.main.inputs) if index.model.proto.ir_version >= 4 else set()
    return {value: known[value] for value in reads if value not in index.weights or value in overridable}


def _infer(index: Index, nodes: Sequence[Node], inputs: Types) -> Types:
    try:
        proto = shape_inference.infer_shapes(fragment.write(index, nodes, inputs, hollow=True), data_prop=True)
    except (shape_inference.InferenceError, ValueError, RuntimeError):
        return {}
    return {info.name: info.type for info in proto.graph.value_info if elements.element(info.type)}


def _control(index: Index, runtime: Opener, node: Node, known: Types) -> None:
    given = [elements.shapeless(known[value]) if value else TypeProto() for value in node.inputs]
    if node.operator == "If":
        given = []
    elif node.operator == "Loop":
        given[:2] = (helper.make_tensor_type_proto(code, None) for code in (TensorProto.INT64, TensorProto.BOOL))
    elif node.operator == "SequenceMap":
        given = [elements.inner(type_) for type_ in given]
    for body in node.bodies.values():
        if len(body.inputs) != len(given) or len(body.outputs) != len(node.outputs) + (node.operator == "Loop"):
            raise CalibError(f"cannot run {index.model.path}: the body of a {node.operator} does not fit its operation")
        known.update(zip(body.inputs, given, strict=True))
        _graph(index, runtime, body, known)
    results = [elements.shapeless(known[value]) for value in body.outputs[node.operator == "Loop" :]]
    if node.operator == "SequenceMap":
        results = [helper.make_sequence_type_proto(type_) for type_ in results]
    known.update(zip(node.outputs, results, strict=True))
