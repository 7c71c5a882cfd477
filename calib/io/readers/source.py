"""What every reader gives: items, which selection and batching then turn into samples."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple

from calib.core.dataset import Feed


class DataItem(NamedTuple):
    """A row, a file, a line or what an iterable yielded."""

    label: str
    where: str
    """Names it in errors."""
    load: Callable[[], Feed]
    """Reads and fits it, on any thread. The feed has a batch axis, which may be shorter than the model's."""


@dataclass(frozen=True)
class DataSource:
    """Opened data. `items` gives the item at a position, or is an iterator where the data can only be read in order."""

    items: Callable[[int], DataItem] | Iterator[DataItem]
    count: int | None
    """Exact where items are got by position; otherwise a guide, if there is one."""
    files: Sequence[Path] = ()
    fill: Mapping[str, int] = field(default_factory=dict)
    """For the inputs whose last axis may be lengthened to form a batch, the value to add."""
