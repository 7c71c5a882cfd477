"""Find the values whose size follows from the numbers in a sample, as speech does from predicted durations."""

from collections.abc import Iterable, Sequence

from calib.exec.graph import operators
from calib.exec.graph.nodes import Node


def unbounded(nodes: Sequence[Node], given: Iterable[str]) -> set[str]:
    """The values whose size cannot be told from the shapes of `given`.

    Operators such as NonZero do not count: their results stay near the size of what they read.
    """
    varying, found = set(given), set[str]()
    for node in nodes:
        sizes = node.inputs[operators.SIZE_INPUTS.get(node.operator, slice(0))]
        if node.operator == "Loop" or not varying.isdisjoint(sizes) or not found.isdisjoint(node.reads):
            found.update(node.outputs)
            varying.update(node.outputs)
        elif node.operator not in ("Shape", "Size") and not varying.isdisjoint(node.reads):
            varying.update(node.outputs)
        found.discard("")
        varying.discard("")
    return found
