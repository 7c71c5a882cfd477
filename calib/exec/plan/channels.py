"""Find each tensor's channel axis.

A weighted layer fixes the axis of its input and of its output. From there the axis spreads, forwards and backwards,
through every operator that keeps channels apart. The nearest layer decides.
"""

import math
from collections import Counter, deque
from collections.abc import Iterator
from typing import NamedTuple

from onnx import TensorProto, numpy_helper

from calib.exec.graph import elements, operators
from calib.exec.graph.inference import Types
from calib.exec.graph.nodes import Index, Node

Dims = tuple[int | str | None, ...]

_SAME_SHAPE = operators.UNARY | operators.NORMALIZATIONS | operators.SOFTMAXES | operators.SHAPE_KEEPING
_BROADCASTING = operators.BINARY | {"Where", "Expand"}
_SAME_RANK = operators.POOLS | operators.RESIZING | {"Concat", "Split", "Slice", "Tile"}
_CARRYING = (
    _SAME_SHAPE | _BROADCASTING | _SAME_RANK | operators.RESHAPING | operators.REDUCTIONS | {"Transpose", "Gather"}
)


class ChannelAxis(NamedTuple):
    """Where a tensor's channels lie. If shape inference cannot confirm it, the recorder checks it on each array."""

    axis: int
    """It may be negative."""
    size: int
    rank: int | None
    """Of the tensor, if that is known."""
    layer_input: bool = False
    """Whether weights multiply the tensor along this axis."""

    @property
    def from_start(self) -> int | None:
        """The axis as a number from 0 up; None if that takes the unknown rank."""
        return self.axis if self.axis >= 0 else self.axis + self.rank if self.rank else None

    @property
    def from_end(self) -> int | None:
        """The axis as a negative number; None if that takes the unknown rank."""
        return self.axis if self.axis < 0 else self.axis - self.rank if self.rank else None

    def is_axis(self, axis: int) -> bool | None:
        """Whether `axis` names this one; None if that takes the unknown rank."""
        own = self.from_end if axis < 0 else self.from_start
        return None if own is None else own == axis


class _Link(NamedTuple):
    """An operator makes `result` from `source`. With no node, control flow hands the one on as the other."""

    node: Node | None
    source: str
    result: str


def find(index: Index, types: Types, constants: set[str]) -> dict[str, ChannelAxis]:
    """By value. The first layer that multiplies a value by weights decides before any other."""
    layers = [layer for node in index.main.walk() for layer in _layer(node, types, constants)]
    found: dict[str, ChannelAxis] = {}
    for value, channels in sorted(layers, key=lambda layer: not layer[1].layer_input):
        found.setdefault(value, channels)
    links: dict[str, list[_Link]] = {}
    for link in (link for node in index.main.walk() for link in _links(node)):
        if all(value and value not in constants and _holds_numbers(types, value) for value in link[1:]):
            links.setdefault(link.source, []).append(link)
            links.setdefault(link.result, []).append(link)
    waiting = deque(found)
    while waiting:
        value = waiting.popleft()
        for link in links.get(value, ()):
            other = link.result if value == link.source else link.source
            if other not in found and (spread := _across(link, value, other, found, index, types)):
                found[other] = spread
                waiting.append(other)
    return found


def reshaped(channels: ChannelAxis, before: Dims | None, after: Dims | None) -> ChannelAxis | None:
    """The same channels in another shape of the same elements, if the shapes prove that an axis holds them."""
    if after is None:
        return None
    for axis in (axis for axis, size in enumerate(after) if size == channels.size):
        if channels.from_end == -1 and _equal_products((), after[axis + 1 :]):
            return _placed(channels, axis, len(after))
        if before is None or (at := channels._replace(rank=len(before)).from_start) is None:
            continue
        if _equal_products(before[:at], after[:axis]) or _equal_products(before[at + 1 :], after[axis + 1 :]):
            return _placed(channels, axis, len(after))
    return None


def transposed(channels: ChannelAxis, node: Node, forwards: bool) -> ChannelAxis | None:
    """The same channels on the other side of a Transpose."""
    order: list[int] = node.attribute("perm") or list(reversed(range(channels.rank or 0)))
    if not -len(order) <= channels.axis < len(order):
        return None
    axis = order.index(channels.axis % len(order)) if forwards else order[channels.axis]
    return ChannelAxis(axis - len(order) if axis == len(order) - 1 else axis, channels.size, len(order))


def length(value: str, channels: ChannelAxis, found: dict[str, ChannelAxis], types: Types) -> int:
    """The size of a value along the axis that `channels` names; 0 if it is unknown."""
    own = found.get(value)
    known = own.size if own and (own.is_axis(channels.axis) or channels.is_axis(own.axis)) else 0
    return _size(elements.shape(types[value]), channels.axis) or known


def _layer(node: Node, types: Types, constants: set[str]) -> Iterator[tuple[str, ChannelAxis]]:
    """The input and the output of a node that applies weights."""
    if node.operator not in operators.WEIGHTED | operators.RECURRENT | {"Gather"} or len(node.inputs) < 2:
        return
    side = int(node.inputs[1] in constants)
    value, result = node.inputs[1 - side], node.outputs[0]
    if node.inputs[side] not in constants or value in constants:
        return
    shape, weight = (elements.shape(types[name]) for name in (value, node.inputs[side]))
    if node.operator == "Gather":
        if side == 0 and len(weight or ()) == 2 and node.attribute("axis", 0) == 0 and _size(weight, 1):
            yield result, ChannelAxis(-1, _size(weight, 1), _rank(types, result))
        return
    if node.operator in operators.RECURRENT:
        if _size(weight, 2):
            yield value, ChannelAxis(-1, _size(weight, 2), 3, layer_input=True)
        if hidden := node.attribute("hidden_size"):
            yield from ((state, ChannelAxis(-1, hidden, _rank(types, state))) for state in node.outputs if state)
        return
    rank, result_rank = _rank(types, value), _rank(types, result)
    axes = operators.layer_axes(node, side, 2 if weight is None else len(weight), rank)
    if axes is None:
        return
    if node.operator in operators.CONVOLUTIONS | operators.GEMMS and weight is not None:
        rank = result_rank = len(weight)

    def count(weight_axis: int) -> int:
        return _size(weight, weight_axis) * (axes.groups if weight_axis else 1)

    if size := count(axes.weight_input) or _size(shape, axes.activation):
        yield value, ChannelAxis(axes.activation, size, rank, layer_input=True)
    if node.operator == "com.microsoft.Attention":
        # The weights hold those of the queries, keys and values side by side, and the output is as wide as the last.
        if size := node.attribute("qkv_hidden_sizes", [_size(weight, 1) // 3])[-1]:
            yield result, ChannelAxis(-1, size, 3)
    elif axes.output is not None and axes.weight_output is not None:
        size = count(axes.weight_output) or _size(elements.shape(types[result]), axes.output)
        if size:
            yield result, ChannelAxis(axes.output, size, result_rank)


def _links(node: Node) -> list[_Link]:
    if node.operator == "If":
        bodies = node.bodies.values()
        return [_Link(None, *pair) for body in bodies for pair in zip(body.outputs, node.outputs, strict=True)]
    if node.operator == "Loop" and node.bodies:
        body = node.bodies["body"]
        stages = [(node.inputs[2:], body.inputs[2:]), (body.outputs[1:], body.inputs[2:])]
        stages.append((body.inputs[2:], node.outputs))
        return [_Link(None, *pair) for sources, results in stages for pair in zip(sources, results, strict=False)]
    if node.operator not in _CARRYING:
        return []
    sources = node.inputs if node.operator in operators.BINARY | {"Concat", "Where"} else node.inputs[:1]
    results = node.outputs if node.operator == "Split" else node.outputs[:1]
    if node.operator in operators.SKIP_NORMS:
        sources, results = node.inputs[:2], node.outputs[::3]
    return [_Link(node, source, result) for source in sources for result in results]


def _across(
    link: _Link, value: str, other: str, found: dict[str, ChannelAxis], index: Index, types: Types
) -> ChannelAxis | None:
    """The channels of `other`, given those of `value` at the other end of the link."""
    node, known, forwards = link.node, found[value], value == link.source
    shape = elements.shape(types[other])
    channels: ChannelAxis | None = known._replace(layer_input=False)
    if node is None or node.operator in _SAME_SHAPE - operators.SKIP_NORMS:
        pass
    elif node.operator in _BROADCASTING | operators.SKIP_NORMS:
        channels = _aligned_at_end(known, shape)
    elif node.operator == "Transpose":
        channels = transposed(known, node, forwards)
    elif node.operator in operators.RESHAPING:
        channels = reshaped(known, elements.shape(types[value]), shape)
        if channels is None and known.axis == 1 and known.size > 1 and _size(shape, 1) == known.size:
            # As in [N, C, H, W] to [N, C, -1], where shape inference loses track of N.
            channels = ChannelAxis(1, known.size, len(shape or ()))
    elif node.operator == "Gather":
        channels = _gathered(known, node, types, shape)
    elif node.operator in operators.REDUCTIONS:
        channels = _reduced(known, node, index, forwards)
    elif node.operator in operators.POOLS:
        channels = channels if known.is_axis(1) else None
    else:
        size = _size(shape, known.axis) or _resized(known, node, other, found, index, types)
        channels = ChannelAxis(known.axis, size, known.rank) if size else None
    if channels is None or shape is None:
        return channels
    fits = -len(shape) <= channels.axis < len(shape) and _size(shape, channels.axis) in (0, channels.size)
    return channels._replace(rank=len(shape)) if fits else None


def _aligned_at_end(channels: ChannelAxis, shape: Dims | None) -> ChannelAxis | None:
    """Broadcasting lines up the last axes."""
    if channels.from_end is None:
        return None
    if shape is None:
        return ChannelAxis(channels.from_end, channels.size, None)
    return _placed(channels, len(shape) + channels.from_end, len(shape)) if len(shape) >= -channels.from_end else None


def _gathered(channels: ChannelAxis, node: Node, types: Types, shape: Dims | None) -> ChannelAxis | None:
    """Gather keeps the axes before and after its own."""
    axis, rank = node.attribute("axis", 0), _rank(types, node.inputs[0])
    if channels.from_end == -1 and rank is None and axis in (0, 1):
        return ChannelAxis(-1, channels.size, None)
    if not rank:
        return None
    if channels.from_start is not None and channels.from_start < axis % rank:
        return ChannelAxis(channels.from_start, channels.size, None)
    return _aligned_at_end(channels, shape) if (channels.from_end or -rank) > axis % rank - rank else None


def _reduced(channels: ChannelAxis, node: Node, index: Index, forwards: bool) -> ChannelAxis | None:
    """A reduction keeps the axes that it does not name."""
    axes = node.attribute("axes") or _integers(index, node.inputs[1:2])
    if not axes:
        return None
    if node.attribute("keepdims", 1):
        return None if any(map(channels.is_axis, axes)) else channels._replace(layer_input=False)
    if not channels.rank:
        return None
    rank = channels.rank + (0 if forwards else len(axes))
    kept = [axis for axis in range(rank) if axis not in axes and axis - rank not in axes]
    at = channels.axis % channels.rank
    if forwards:
        return _placed(channels, kept.index(at), len(kept)) if at in kept else None
    return _placed(channels, kept[at], rank) if at < len(kept) else None


def _resized(
    channels: ChannelAxis, node: Node, other: str, found: dict[str, ChannelAxis], index: Index, types: Types
) -> int:
    """How many channels `other` has, where an operator may change that and shape inference does not tell."""
    if node.operator not in ("Concat", "Split") or not channels.is_axis(node.attribute("axis", 0)):
        return channels.size
    parts, whole = (node.inputs, node.outputs[0]) if node.operator == "Concat" else (node.outputs, node.inputs[0])
    sizes = [length(part, channels, found, types) for part in parts]
    if node.operator == "Split":
        equal = [] if node.inputs[1:] or channels.size % len(parts) else [channels.size // len(parts)] * len(parts)
        sizes = node.attribute("split") or _integers(index, node.inputs[1:]) or (sizes if other == whole else equal)
    if other == whole:
        return sum(sizes) if all(sizes) else 0
    return sizes[parts.index(other)] if len(sizes) == len(parts) else 0


def _placed(channels: ChannelAxis, axis: int, rank: int) -> ChannelAxis:
    """The channels on an axis of another tensor. It is counted from the same end as before."""
    return ChannelAxis(axis - rank if channels.axis < 0 else axis, channels.size, rank)


def _equal_products(a: Dims, b: Dims) -> bool:
    numbers = [math.prod(size for size in dims if isinstance(size, int)) for dims in (a, b)]
    symbols = [Counter(size for size in dims if not isinstance(size, int)) for dims in (a, b)]
    return numbers[0] == numbers[1] and symbols[0] == symbols[1] and None not in symbols[0]


def _integers(index: Index, values: list[str]) -> list[int]:
    """The contents of the one weight that `values` names, if it does."""
    weight = index.weights.get(values[0]) if values else None
    if weight is None or weight.data_location == TensorProto.EXTERNAL:
        return []
    return [int(number) for number in numpy_helper.to_array(weight).flat]


def _holds_numbers(types: Types, value: str) -> bool:
    return value in types and types[value].tensor_type.elem_type not in (0, TensorProto.BOOL, TensorProto.STRING)


def _rank(types: Types, value: str) -> int | None:
    shape = elements.shape(types[value])
    return None if shape is None else len(shape)


def _size(shape: Dims | None, axis: int) -> int:
    size = shape[axis] if shape is not None and -len(shape) <= axis < len(shape) else None
    return size if isinstance(size, int) else 0
