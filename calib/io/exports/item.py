"""What a writer is given, and what the writers share."""

from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np

from calib.core.catalog import TensorInfo
from calib.core.dump import Tensor
from calib.core.ranges import RangeChoice
from calib.io.atomic import replacing


class Item(NamedTuple):
    """One tensor of the model that an export is for."""

    info: TensorInfo
    tensors: list[Tensor]
    """The recorded tensors that give its statistics."""
    choice: RangeChoice | None
    """None if it never held a value."""


def ranged(items: Sequence[Item]) -> Iterator[tuple[TensorInfo, RangeChoice]]:
    """The items that have a range."""
    return ((item.info, item.choice) for item in items if item.choice)


def within(dtype: str, value: float) -> float:
    """The nearest value that stays finite in a type."""
    largest = float(np.finfo(dtype).max)
    return min(max(value, -largest), largest)


def write_text(path: Path, text: str) -> None:
    """Write atomically."""
    with replacing(path) as temporary:
        temporary.write_bytes(text.encode())
