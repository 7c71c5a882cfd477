"""The shapes that a model's inputs had."""

from collections.abc import Iterable, Mapping
from typing import Any, NamedTuple


class ShapeRange(NamedTuple):
    """The least and the greatest size that each axis of an input had."""

    least: tuple[int, ...]
    greatest: tuple[int, ...]


InputShapes = dict[str, ShapeRange | None]
"""By the input's name. None for an input whose rank varied."""


def add(parts: Iterable[Mapping[str, ShapeRange | None]]) -> InputShapes:
    """The ranges that cover those of all the parts."""
    total: InputShapes = {}
    for part in parts:
        for name, seen in part.items():
            total[name] = _widest(total[name], seen) if name in total else seen
    return dict(sorted(total.items()))


def from_json(shapes: Mapping[str, Any] | None) -> InputShapes | None:
    """Restore what JSON turned into lists."""
    if shapes is None:
        return None
    if not isinstance(shapes, Mapping):
        raise ValueError("its shapes are malformed")
    return {name: seen and ShapeRange(*(tuple(map(int, sizes)) for sizes in seen)) for name, seen in shapes.items()}


def _widest(a: ShapeRange | None, b: ShapeRange | None) -> ShapeRange | None:
    if a is None or b is None or len(a.least) != len(b.least):
        return None
    return ShapeRange(tuple(map(min, a.least, b.least)), tuple(map(max, a.greatest, b.greatest)))
