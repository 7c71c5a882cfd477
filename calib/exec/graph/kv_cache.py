"""Find a model's key/value caches, and the shape that each has when it is empty."""

import re

from calib.core.dataset import InputSpec
from calib.exec.graph import elements, operators
from calib.exec.graph.nodes import Index, Node

_CACHE_WORDS = re.compile("past|cache", re.IGNORECASE)
_KEEPS_WIDTH = operators.ELEMENTWISE | operators.NORMALIZATIONS | {"Cast", "Identity", "com.microsoft.RotaryEmbedding"}


def mark(index: Index, specs: list[InputSpec]) -> list[InputSpec]:
    """`specs`, in which each cache has its `cache_axis`, and the size of a head if only the graph tells it.

    A name alone is not enough, since a forecasting model's data is also called its past.
    """
    nodes = list(index.main.walk())
    fused = {
        value: (node, part)
        for node in nodes
        for part, value in enumerate(node.inputs[operators.PAST_INPUTS.get(node.operator, slice(0))])
    }
    appended_to = {node.inputs[0]: node for node in nodes if node.operator == "Concat" and len(node.inputs) == 2}
    gives_present = any("present" in name.lower() for name in index.main.outputs)

    def marked(spec: InputSpec) -> InputSpec:
        if spec.kind != "tensor" or not spec.required or spec.shape is None or len(spec.shape) < 3:
            return spec
        shape = list(spec.shape)
        past_axes = [axis for axis, size in enumerate(shape) if is_past_length(size)]
        named = past_axes or _CACHE_WORDS.search(spec.name)
        if spec.name in fused:
            axis = -2
            if not isinstance(shape[-1], int):
                shape[-1] = _head_size(index, *fused[spec.name]) or shape[-1]
        elif named and spec.name in appended_to and (gives_present or len(shape) > 3):
            axis = appended_to[spec.name].attribute("axis", 0)
        elif past_axes and gives_present and len(shape) > 3:
            axis = past_axes[0]
        else:
            return spec
        if not -len(shape) <= axis < len(shape) or isinstance(shape[axis], int):
            return spec
        return spec._replace(shape=tuple(shape), cache_axis=axis % len(shape))

    return [marked(spec) for spec in specs]


def is_past_length(size: int | str | None) -> bool:
    """Whether an axis is named as the length of a cache. The mask over one has an axis such as "past + 1"."""
    return isinstance(size, str) and "past" in size.lower() and "+" not in size


def _head_size(index: Index, attention: Node, part: int) -> int:
    """Of the keys if `part` is 0, or of the values if it is 1. It is 0 if unknown."""
    query_heads = attention.attribute("num_heads") or attention.attribute("q_num_heads", 0)
    heads = attention.attribute("kv_num_heads", query_heads)
    if attention.operator == "com.microsoft.Attention" or not heads:
        return 0
    if own := attention.inputs[1 + part]:
        return _width(index, own) // int(heads)
    return _width(index, attention.inputs[0]) // int(query_heads + 2 * heads)  # Queries, keys and values are packed.


def _width(index: Index, value: str) -> int:
    """The size of a value's last axis, from the layer that makes it or else as the file declares it; 0 if unknown."""
    declared = (info.type for info in index.model.proto.graph.value_info if info.name == value)
    node = index.producers.get(value)
    while node and node.operator in _KEEPS_WIDTH:
        node = index.producers.get(next((source for source in node.inputs if source not in index.weights), ""))
    if node and node.operator == "com.microsoft.MatMulNBits":
        return int(node.attribute("N"))
    if node and node.operator in operators.WEIGHTED and node.inputs[1] in index.weights:
        dims = index.weights[node.inputs[1]].dims
        axes = operators.layer_axes(node, 1, len(dims))
        if axes and axes.output == -1 and axes.weight_output is not None:
            return dims[axes.weight_output]
    sizes = [shape[-1] for shape in map(elements.shape, declared) if shape]
    return next((size for size in sizes if isinstance(size, int)), 0)
