"""What a dump keeps of each sample."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, fields
from typing import Any, Protocol

import numpy as np
from numpy.typing import NDArray

BLOCK_BYTES = 4 << 20


class Column(Protocol):
    """An array, or an HDF5 dataset that is read when sliced."""

    @property
    def shape(self) -> tuple[int, ...]: ...

    def __getitem__(self, where: Any, /) -> Any: ...


@dataclass(frozen=True)
class SampleRows:
    """Columns with an entry for each sample, in order of (dataset, index)."""

    dataset: NDArray[np.int64]
    """Position in `Dump.datasets`."""
    index: NDArray[np.int64]
    """Position in that dataset, before sharding."""
    label: Column
    """Text: a file's name, or a row."""
    digest: NDArray[np.uint64]
    """A hash of the sample's inputs."""
    padding: NDArray[np.int64]
    """How many of the batch's rows are repeats that fill a fixed size."""
    first_nonfinite: NDArray[np.int64]
    """The row of the first tensor that held NaN or Inf, a mask's -Inf apart; -1 if none did."""
    extremes: Column
    """(samples, tensors, 2) float64: finite min and max, NaN where there was no finite value."""
    unmasked_min: Column
    """(samples, masked tensors) float64: the least value above `MASK_FLOOR`, NaN where there was none."""

    def __len__(self) -> int:
        return len(self.index)

    def columns(self) -> dict[str, Column]:
        """Every column by name."""
        return {field.name: getattr(self, field.name) for field in fields(self)}

    def take(self, where: slice | NDArray[np.intp]) -> "SampleRows":
        """Some samples, in memory. Positions must ascend where columns are on disk."""
        return SampleRows(**{name: column[where] for name, column in self.columns().items()})

    def blocks(self) -> Iterator["SampleRows"]:
        """All samples, a few megabytes at a time."""
        step = block_length(self.extremes.shape[1])
        return (self.take(slice(start, start + step)) for start in range(0, len(self), step))


def block_length(tensors: int) -> int:
    """How many samples' rows take a few megabytes."""
    return max(1, BLOCK_BYTES // (16 * tensors + 512))


def concatenate(blocks: Sequence[SampleRows]) -> SampleRows:
    """Join blocks in memory."""
    columns = [block.columns() for block in blocks]
    joined: dict[str, Any] = {name: np.concatenate([block[name][:] for block in columns]) for name in columns[0]}
    return SampleRows(**joined)
