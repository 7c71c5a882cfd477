"""Cut a graph into segments.

Small segments keep activations in the processor's cache until they are reduced, and bound memory. Where the cuts lie
affects how ONNX Runtime rounds, so they depend on the model, the budget and the input shapes, and on nothing else.
"""

from collections.abc import Container, Iterator, Mapping

from calib.exec.graph import elements
from calib.exec.graph.inference import Types
from calib.exec.graph.nodes import Node

CACHE_BYTES = 4 << 20
LIGHT_BYTES = 32 << 20
MAX_NODES = 500
"""ONNX Runtime's set-up time grows faster than the number of outputs."""

Span = tuple[int, int]


def weigh(nodes: list[Node], sizes: Mapping[str, int], held: Container[str]) -> list[int]:
    """For each node, the bytes of its outputs that are in `held`."""
    return [sum(sizes[value] for value in node.outputs if value in held) for node in nodes]


def cut(nodes: list[Node], weights: list[int], limit: int) -> Iterator[Span]:
    """Fill each segment up to `limit` bytes. A control-flow node stands alone."""
    start, total = 0, 0
    for position, node in enumerate(nodes):
        full = position - start >= MAX_NODES or (weights[position] and total and total + weights[position] > limit)
        if position > start and (full or node.bodies or nodes[start].bodies):
            yield start, position
            start, total = position, 0
        total += weights[position]
    if nodes:
        yield start, len(nodes)


def join(nodes: list[Node], spans: list[Span], weights: list[int], limit: int) -> Iterator[Span]:
    """Unite all the segments if they fit together, or else those of each half, and so on."""
    start, stop = spans[0][0], spans[-1][1]
    fits = stop - start <= MAX_NODES and sum(weights[start:stop]) <= limit
    if len(spans) == 1 or (fits and not any(node.bodies for node in nodes[start:stop])):
        yield start, stop
    else:
        yield from join(nodes, spans[: len(spans) // 2], weights, limit)
        yield from join(nodes, spans[len(spans) // 2 :], weights, limit)


def halve(span: Span, weights: list[int], limit: int) -> Iterator[Span]:
    """Split a segment until its parts fit. Halving lets inputs of different shapes share most sessions."""
    start, stop = span
    if stop - start == 1 or sum(weights[start:stop]) <= limit:
        yield span
    else:
        middle = (start + stop) // 2
        yield from halve((start, middle), weights, limit)
        yield from halve((middle, stop), weights, limit)


def group(values: list[str], types: Types, limit: int) -> Iterator[list[str]]:
    """Divide constants into groups to compute together."""
    members: list[str] = []
    total = 0
    for value in values:
        size = elements.least_bytes(types[value])
        if members and (total + size > limit or len(members) == MAX_NODES):
            yield members
            members, total = [], 0
        members.append(value)
        total += size
    if members:
        yield members
