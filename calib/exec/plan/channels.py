"""Find the axis along which weights multiply each tensor."""

from typing import NamedTuple

from calib.exec.graph import elements
from calib.exec.graph.inference import Types
from calib.exec.graph.nodes import Index, Node


class Channels(NamedTuple):
    """A tensor's input-channel axis."""

    axis: int
    size: int
    last: bool
    """Whether the axis is the last, so that a flat array can be cut into rows without knowing its shape."""


def find(index: Index, types: Types, constants: set[str]) -> dict[str, Channels]:
    """By value. The first Conv, ConvTranspose, MatMul or Gemm that multiplies it by a constant decides."""
    found: dict[str, Channels] = {}
    for node in index.main.walk():
        if node.operator in ("Conv", "ConvTranspose", "MatMul", "Gemm") and len(node.inputs) >= 2:
            for side in (0, 1):
                value, weight = node.inputs[side], node.inputs[1 - side]
                wanted = weight in constants and value not in constants and value not in found
                if wanted and (channels := _channels(node, side, types)):
                    found[value] = channels
    return found


def _channels(node: Node, side: int, types: Types) -> Channels | None:
    shape, weight = (elements.shape(types[node.inputs[position]]) for position in (side, 1 - side))
    if node.operator == "Gemm":
        # The axes that meet: A's second and B's first, unless transposed.
        axes = [1 - bool(node.attribute("transA")), int(bool(node.attribute("transB")))]
    elif node.operator == "MatMul":
        right = weight if side == 0 else shape
        axes = [-1, -1 if right is not None and len(right) == 1 else -2]
    elif side == 0:
        axes = [1, 1 if node.operator == "Conv" else 0]
    else:
        return None
    axis, size = axes[side], _size(weight, axes[1 - side])
    size = size * node.attribute("group", 1) if size and node.operator == "Conv" else size or _size(shape, axis)
    return Channels(axis, size, axis == -1 or (node.operator == "Gemm" and axis == 1)) if size else None


def _size(shape: tuple[int | str | None, ...] | None, axis: int) -> int:
    size = shape[axis] if shape is not None and -len(shape) <= axis < len(shape) else None
    return size if isinstance(size, int) else 0
