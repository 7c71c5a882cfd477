"""The columns of a dump as HDF5 datasets: written with checksums, and checked before they are read."""

import math
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import h5py
import numpy as np
from numpy.typing import NDArray

from calib.core.errors import CalibError

Shape = tuple[int | None, ...]
"""None stands for any length."""

CHUNK_BYTES = 256 << 10
MAX_COMPRESSION = 1032
"""The most that the deflate algorithm can shrink anything."""
INTEGERS, FLOATS, FLAGS, TEXT = "iu", "f", "b", "SO"
"""The values of `numpy.dtype.kind` that a column of each sort may have."""


def write(group: h5py.Group, name: str, values: NDArray[Any]) -> None:
    """Store a whole column."""
    if not values.size:
        group[name] = values
        return
    # Chunks of even length, since the last takes as much room as the others however little it holds.
    rows = math.ceil(len(values) / math.ceil(values.nbytes / CHUNK_BYTES))
    group.create_dataset(name, data=values, chunks=(rows, *values.shape[1:]), **_filters(values.dtype))


def append(group: h5py.Group, name: str, values: NDArray[Any]) -> None:
    """Add rows to a column, which is created if need be. Its chunks suit reading by row and by column alike."""
    if name not in group:
        chunks = (64, *(min(max(size, 1), 64) for size in values.shape[1:])) if values.ndim > 1 else (512,)
        shape, unlimited = (0, *values.shape[1:]), (None, *(size or None for size in values.shape[1:]))
        group.create_dataset(name, shape, values.dtype, maxshape=unlimited, chunks=chunks, **_filters(values.dtype))
    elif values.dtype.kind == "S" and values.itemsize > group[name].dtype.itemsize:
        narrow, wide = group.pop(name), h5py.string_dtype(length=2 * values.itemsize)
        append(group, name, np.empty(0, wide))
        for start in range(0, len(narrow), narrow.chunks[0]):
            append(group, name, narrow[start : start + narrow.chunks[0]])
    dataset = group[name]
    start = len(dataset)
    dataset.resize(start + len(values), axis=0)
    dataset[start:] = values


def encoded(texts: Iterable[str]) -> NDArray[Any]:
    """As UTF-8 of one fixed length, since HDF5 keeps no checksum of text whose length varies."""
    # A file's name need not be valid Unicode.
    spelt = [text.encode(errors="backslashreplace") for text in texts]
    return np.array(spelt, h5py.string_dtype(length=max([1, *map(len, spelt)])))


def _filters(dtype: np.dtype[Any]) -> dict[str, Any]:
    # Floats would take long to compress, and shrink little.
    if dtype.kind == "f":
        return {"fletcher32": True}
    return {"fletcher32": True, "shuffle": dtype.kind != "S", "compression": "gzip", "compression_opts": 1}


class StoredColumn:
    """A dataset of the expected sort and shape, which is read when it is sliced."""

    def __init__(self, path: Path, group: h5py.Group, name: str, kinds: str, shape: Shape) -> None:
        dataset = group[name]
        self._path, self._name = path, f"{group.name}/{name}".lstrip("/")
        if not isinstance(dataset, h5py.Dataset) or dataset.dtype.kind not in kinds or dataset.shape is None:
            raise ValueError(f"{self._name} is of the wrong type")
        self.shape: tuple[int, ...] = dataset.shape
        if len(shape) != dataset.ndim or any(a not in (None, b) for a, b in zip(shape, self.shape, strict=True)):
            expected = ", ".join("any" if size is None else str(size) for size in shape)
            raise ValueError(f"{self._name} has the shape {list(self.shape)}, where [{expected}] is expected")
        if dataset.size and not _is_stored_whole(dataset):
            raise ValueError(f"{self._name} declares {dataset.nbytes:,} bytes, which the file does not hold")
        self._values = dataset.asstr() if kinds == TEXT else dataset

    def __getitem__(self, where: Any, /) -> Any:
        with reading(self._path, self._name):
            return self._values[where]


def _is_stored_whole(dataset: h5py.Dataset) -> bool:
    """HDF5 gives zeros for what was never written, so a small file could otherwise take any amount of memory."""
    stored = min(dataset.id.get_storage_size(), dataset.file.id.get_filesize())
    if dataset.chunks is None:
        return bool(dataset.nbytes <= stored and not dataset.external)
    chunks = math.prod(-(-size // step) for size, step in zip(dataset.shape, dataset.chunks, strict=True))
    unpacked = chunks * math.prod(dataset.chunks) * dataset.dtype.itemsize
    return bool(unpacked <= MAX_COMPRESSION * stored and dataset.id.get_num_chunks() >= chunks)


@contextmanager
def reading(path: Path, part: str = "") -> Iterator[None]:
    """Turn each way in which reading a dump, or a part of it, can fail into one message."""
    try:
        yield
    except (OSError, KeyError, ValueError, TypeError, RuntimeError) as error:
        cause = f"cannot read {part}: {error}" if part else error
        raise CalibError(f"{path} is cut off, damaged or not a dump: {cause}") from error
