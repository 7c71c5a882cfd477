"""Arrays that hold a whole dataset, split along their first axis."""

import math
from collections.abc import Callable, Mapping, Sequence
from contextlib import closing
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from calib.core.conform import as_array, fitted_shape
from calib.core.dataset import Feed, InputSpec
from calib.core.errors import CalibError
from calib.io.readers import files, labels, limits
from calib.io.readers.arrays import npy
from calib.io.readers.fitting import Fitter
from calib.io.readers.source import DataItem, DataSource


def read_npy(path: Path, fitter: Fitter) -> DataSource:
    """One array, for a model with one input."""
    return split({fitter.sole(str(path)).name: npy.open_array(path)}, str(path), fitter)


def read_npz(path: Path, fitter: Fitter) -> DataSource:
    """Arrays named after the inputs."""
    with closing(npy.Archive(path)) as archive:
        return from_named(
            list(archive.members), lambda key: archive.open(key, fitter.options.shuffle), str(path), fitter
        )


def read_memory(data: Any, fitter: Fitter) -> DataSource:
    """An array, or a mapping of arrays, that the caller holds."""
    where, label = "the data", fitter.options.labels
    if isinstance(data, Mapping):
        keys = fitter.match(labels.set_aside(list(data), fitter.options, where), where)
        values = {name: data[key] for name, key in keys.items()}
    elif label:
        raise CalibError(f"--labels names {label!r}, but the data is one array: give a dict of arrays")
    else:
        values = {fitter.sole(where).name: data}
    arrays = {spec.name: as_array(values[spec.name], spec, where) for spec in fitter.specs if spec.name in values}
    with files.reading(f"{where}, array {label!r}", "an array of labels"):
        truth = np.asarray(data[label]) if label else None
    return split(arrays, where, fitter, truth)


def from_named(names: Sequence[str], open_array: Callable[[str], Any], where: str, fitter: Fitter) -> DataSource:
    """The rows of a file of named arrays. Only those of the inputs and the labels are opened."""
    label = fitter.options.labels
    keys = fitter.match(labels.set_aside(names, fitter.options, where), where)
    arrays = {name: open_array(key) for name, key in keys.items()}
    return split(arrays, where, fitter, open_array(label) if label else None)


def split(arrays: Mapping[str, Any], where: str, fitter: Fitter, truth: Any = None) -> DataSource:
    """An item for each row of some arrays, which are named after inputs and need only a shape, a type and slicing.

    `truth` is such an array of labels.
    """
    shared, sliced = {}, []
    for spec in fitter.specs:
        if spec.name not in arrays:
            continue
        array = arrays[spec.name]
        whole = _is_whole(array.shape, spec, fitter)
        size = math.prod(array.shape[0 if whole else 1 :]) * array.dtype.itemsize
        limits.check(f"a sample of {where}", size, limits.SAMPLE_BYTES, "bytes")
        if whole:
            shared[spec.name] = array[:] if array.shape else array[()]
        else:
            # A row keeps the first axis as its batch, unless it has an axis for that already.
            stacked = spec.kind == "sequence" or (spec.shape is not None and len(array.shape) > len(spec.shape))
            sliced.append((spec.name, array, stacked))
    counts = {name: array.shape[0] for name, array, _ in sliced}
    if len(set(counts.values())) > 1:
        lengths = ", ".join(f"{name!r} has {count:,}" for name, count in counts.items())
        raise CalibError(f"the arrays of {where} must have a row for each sample, but {lengths}")
    count = max(counts.values(), default=1)
    limits.check(where, count, limits.ITEMS, "rows")
    if truth is not None and truth.shape[:1] != (count,):
        raise CalibError(f"{where} has {count:,} samples, but its labels have the shape {list(truth.shape)}")

    def read(row: int) -> dict[str, Any]:
        values = shared.copy()
        for name, array, stacked in sliced:
            rows = array[row : row + 1]
            values[name] = rows[0] if stacked else rows
        return values

    def load(row: int, place: str) -> Feed:
        return fitter.fit(read(row), place)

    def item(row: int) -> DataItem:
        place = f"{where}, row {row}"
        loader = partial(fitter.fit, read(row), place) if eager else partial(load, row, place)
        if truth is None:
            return DataItem(f"row {row}", place, loader)
        label = truth[row : row + 1][0]
        if not any(stacked for *_, stacked in sliced):
            return DataItem(f"row {row}", place, loader, (labels.as_label(label, place),))
        # Each row is a batch, whose size decides how its labels are split.
        feed = loader()
        return DataItem(f"row {row}", place, feed.copy, labels.per_row(label, feed, fitter, place))

    # Threads load out of order, which a compressed stream cannot serve.
    eager = any(isinstance(array, npy.Rows) and array.in_order for array in arrays.values())
    return DataSource(item, count)


def _is_whole(shape: tuple[int, ...], spec: InputSpec, fitter: Fitter) -> bool:
    """Whether an array is one value for the input, not a row for each sample."""
    if not shape or spec.shape is None or spec.kind != "tensor":
        return not shape
    if spec.name not in fitter.batched:
        return fitted_shape(shape, spec.shape) is not None
    if len(shape) >= len(spec.shape):
        return False
    # With an axis too few, it lacks either its batch axis or a lone channel. What fits neither is refused whole.
    fitted = fitted_shape(shape, (None, *spec.shape[1:]))
    return fitted is None or fitted[0] == 1
