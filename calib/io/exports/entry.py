"""What a writer is given, and what the writers share."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np

from calib.core.catalog import TensorInfo
from calib.core.dump import Tensor
from calib.core.ranges import RangeChoice


class ExportEntry(NamedTuple):
    """One tensor of the model that an export is for."""

    info: TensorInfo
    tensors: list[Tensor]
    """The recorded tensors that give its statistics."""
    choice: RangeChoice | None
    """None if it never held a value."""


def ranged(entries: Sequence[ExportEntry]) -> Iterator[tuple[TensorInfo, RangeChoice]]:
    """The entries that have a range."""
    return ((entry.info, entry.choice) for entry in entries if entry.choice)


def within(dtype: str, value: float) -> float:
    """The nearest value that stays finite in a type."""
    largest = float(np.finfo(dtype).max)
    return min(max(value, -largest), largest)
