"""A structural hash for each value, from its operator, attributes, weights and inputs, and from no name."""

from functools import cache
from itertools import count

import xxhash
from onnx import AttributeProto, TensorProto, defs, numpy_helper

from calib.exec.graph import elements
from calib.exec.graph.load import Model, extent
from calib.exec.graph.nodes import Graph, Index, Node


def fingerprints(index: Index) -> dict[str, bytes]:
    """By value. In a body, a hash covers the inputs of the If or Loop too. Each random operator has its own."""
    found = {value: weight_hash(index.model, weight) for value, weight in index.weights.items()} | {"": b""}
    fed = [pair for pair in zip(index.main.inputs, index.main.input_types, strict=True) if pair[0] not in found]
    found.update({value: _hash("input", i, elements.element(type_)) for i, (value, type_) in enumerate(fed)})
    draws = count()

    def visit(graph: Graph, context: bytes) -> None:
        for node in graph.nodes:
            whole = _hash(context, _operation(index, node), [found[value] for value in node.inputs])
            if node.random:
                whole = _hash(whole, next(draws))
            for role, body in node.bodies.items():
                found.update({value: _hash(whole, role, i) for i, value in enumerate(body.inputs)})
                visit(body, _hash(whole, role))
            results = [value for body in node.bodies.values() for value in body.outputs] or node.captures
            whole = _hash(whole, [found[value] for value in results]) if results else whole
            found.update({value: _hash(whole, i) for i, value in enumerate(node.outputs) if value})

    visit(index.main, b"")
    return found


def _hash(*parts: object) -> bytes:
    return xxhash.xxh3_128_digest(repr(parts).encode())


def _operation(index: Index, node: Node) -> bytes:
    attributes = {a.name: _attribute(index.model, a) for a in node.proto.attribute if a.name not in node.bodies}
    version = 0 if "." in node.operator else _since(node.operator, index.opsets.get("", 1))
    return _hash(node.operator, version, sorted(attributes.items()))


@cache
def _since(operator: str, opset: int) -> int:
    """The opset that last changed the operator: Softmax, for one, means something else before 13."""
    try:
        return defs.get_schema(operator, opset).since_version
    except defs.SchemaError:
        return 0


def _attribute(model: Model, attribute: AttributeProto) -> bytes:
    if attribute.type == AttributeProto.TENSOR:
        return weight_hash(model, attribute.t)
    if attribute.type == AttributeProto.GRAPH:
        return attribute.g.SerializeToString()
    return _hash(attribute.f, attribute.i, attribute.s, *attribute.floats, *attribute.ints, *attribute.strings)


def weight_hash(model: Model, tensor: TensorProto) -> bytes:
    """The same however the values are stored: inline, in another file, or as a list of numbers."""
    if tensor.data_location == TensorProto.EXTERNAL:
        content: object = model.external_digests[extent(tensor)]
    elif tensor.data_type == TensorProto.STRING:
        content = list(tensor.string_data)
    else:
        raw = tensor if tensor.HasField("raw_data") else numpy_helper.from_array(numpy_helper.to_array(tensor))
        content = xxhash.xxh3_128_digest(raw.raw_data)
    return _hash(tensor.data_type, list(tensor.dims), content)
