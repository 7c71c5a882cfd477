"""What the graph says about each of a model's outputs, before any sample is run."""

import re
from collections.abc import Iterator
from dataclasses import dataclass, field

from calib.exec.graph import elements, operators, signature
from calib.exec.graph.nodes import Index, Node

_LOOKED_PAST = operators.RESHAPING | operators.PERMUTING | operators.SELECTING | operators.RESIZING
_LOOKED_PAST |= {"Identity", "Cast", "Dropout", "ai.onnx.ml.ZipMap"}
"""Operators whose result is the same kind of thing as their first input: logits stay logits."""
_CACHE_NAME = re.compile(r"(^|[^a-z])(presents?|past|cache[ds]?)([^a-z]|$)")


@dataclass
class OutputTraits:
    """One output, as the graph shows it."""

    name: str
    ends: set[str] = field(default_factory=set)
    """The last operators that compute it, past those that only move values or apply a constant."""
    joined: bool = False
    """Whether a Concat makes it of several parts."""
    cache: bool = False
    """Whether it is a key/value cache."""
    variable: bool = False
    """Whether its length, or the order of its rows, depends on values that quantization changes."""
    feeds_softmax: bool = False
    """Whether the model itself takes a Softmax along its last axis."""
    vocabulary: int = 0
    """The rows of the largest table in which the model looks an input up, or 0 if there is none."""
    tokens: str = ""
    """That input."""
    generates: bool = False
    """Whether the model takes a key/value cache."""


def output_traits(index: Index) -> dict[str, OutputTraits]:
    """By name, in the model's order."""
    constants = index.constants()
    vocabulary, tokens = max(_token_tables(index), default=(0, ""))
    generates = any(spec.cache_axis is not None for spec in signature.inputs(index))
    resized, reordered = _data_dependent(index)
    softmaxes = (node for node in index.main.nodes if node.operator in operators.SOFTMAXES)
    before_softmax = {node.inputs[0] for node in softmaxes if node.attribute("axis", -1) == -1}
    found = {}
    for output, value in zip(index.model.proto.graph.output, index.main.outputs, strict=True):
        ends = {node.operator for node in _ends(index, value, constants)}
        shape = elements.shape(output.type)
        fixed_shape = shape is not None and all(isinstance(size, int) for size in shape)
        found[output.name] = OutputTraits(
            output.name,
            ends=ends - {"Concat"},
            joined="Concat" in ends,
            cache=(shape is None or len(shape) >= 3) and _is_cache(index, output.name, value),
            variable=value in reordered or (value in resized and not fixed_shape),
            feeds_softmax=value in before_softmax,
            vocabulary=vocabulary,
            tokens=tokens,
            generates=generates,
        )
    return found


def _ends(index: Index, output: str, constants: set[str]) -> Iterator[Node]:
    """The last nodes that compute an output, and each Concat or reduction on the way to them."""
    waiting, seen = [output], set()
    while waiting:
        value = waiting.pop()
        node = index.producers.get(value)
        if node is None or value in seen or value in constants:
            continue
        seen.add(value)
        computed = [source for source in node.inputs if source and source not in constants]
        if node.operator == "If":
            waiting += [body.outputs[node.outputs.index(value)] for body in node.bodies.values()]
        elif node.operator in _LOOKED_PAST:
            waiting += node.inputs[:1]
        elif node.operator in operators.ARITHMETIC and len(computed) == 1:
            waiting += computed
        else:
            yield node
            waiting += computed if node.operator in ("Concat", "ReduceMean", "ReduceMax") else []


def _is_cache(index: Index, name: str, value: str) -> bool:
    node = index.producers.get(value)
    from_attention = node is not None and node.proto.op_type.endswith("Attention") and value != node.outputs[0]
    return from_attention or bool(_CACHE_NAME.search(name.lower()))


def _data_dependent(index: Index) -> tuple[set[str], set[str]]:
    """The values whose shape quantization can change, and those whose order it can, since a TopK picked them."""
    computed: set[str] = set()
    resized: set[str] = set()
    reordered: set[str] = set()
    for node in index.main.walk():
        operator, outputs = node.operator, [value for value in node.outputs if value]
        reads = [*node.reads, *(value for body in node.bodies.values() for value in body.outputs)]
        if operator in operators.LAYERS or (operator not in ("Shape", "Size") and not computed.isdisjoint(reads)):
            computed.update(outputs)
        if operator.startswith("Scatter"):  # It puts what was picked back in its place, as a mixture of experts does.
            reads = node.inputs[:1]
        sizing = node.inputs[operators.SHAPE_DECIDING_INPUTS.get(operator, slice(0))]
        if not computed.isdisjoint(sizing) or not resized.isdisjoint(reads):
            resized.update(outputs)
        if operator == "TopK" and node.inputs[0] in computed:
            reordered.update(outputs[1:])
        elif (
            operator not in operators.LAYERS
            and not operator.startswith(("Reduce", "Shape"))
            and reordered.intersection(reads)
        ):
            reordered.update(outputs)
    return resized, reordered


def _token_tables(index: Index) -> Iterator[tuple[int, str]]:
    """The rows of each embedding table, and the input that is looked up in it."""
    for node in index.main.walk():
        if node.operator not in operators.LOOKUPS:
            continue
        table, tokens = (_origin(index, value) for value in node.inputs[:2])
        if table in index.weights and tokens in index.main.inputs and "pos" not in tokens.lower():
            # A table that is tied to the head is stored as the head has it, which may be transposed.
            dims = list(index.weights[table].dims) or [0]
            yield dims[0] if table == node.inputs[0] else max(dims), tokens


def _origin(index: Index, value: str) -> str:
    while (node := index.producers.get(value)) and node.operator in _LOOKED_PAST - operators.LOOKUPS:
        value = node.inputs[0]
    return value
