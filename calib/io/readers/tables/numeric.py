"""Tables of numbers: a row is a sample."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import partial
from itertools import islice
from pathlib import Path
from typing import Any

import numpy as np

from calib.core.conform import describe, fitted_shape, is_float, listing
from calib.core.dataset import Feed, InputSpec
from calib.core.errors import CalibError
from calib.io.readers.fitting import Fitter
from calib.io.readers.source import DataItem, DataSource
from calib.io.readers.tables.opening import open_table
from calib.io.readers.tables.table import DataTable

Columns = list[tuple[InputSpec, list[int]]]
"""Each input, with the columns that fill it in order."""


def read(path: Path, fitter: Fitter) -> DataSource:
    """The rows of one table."""
    return read_files([path], [""], fitter)


def read_files(paths: Sequence[Path], names: Sequence[str], fitter: Fitter) -> DataSource:
    """The rows of several tables, one after another."""
    resolved = _named_features(open_table(paths[0], fitter.options), fitter)
    if resolved:
        fitter = Fitter(fitter.model_specs, replace(fitter.options, field=resolved["field"]))
    options = fitter.options

    def items() -> Iterator[DataItem]:
        for path, name in zip(paths, names, strict=True):
            table = open_table(path, options)
            label = table.label_column(options.labels)
            inputs = _columns(table, label, fitter)
            used = [column for _, columns in inputs for column in columns] + label
            for place, cells in table.rows(used):
                where, row = f"{path}, {place}", dict(zip(used, cells, strict=True))
                truth = table.label(cells[-1], label[0], where) if label else None
                yield DataItem(
                    f"{name} {place}".lstrip(), where, partial(_feed, table, row, inputs, fitter, where), truth
                )

    # Counting is a pass that converts nothing, and also finds a broken row before the run starts.
    count = sum(1 for _ in islice(items(), options.limit))
    return DataSource(items(), count, paths, kind="table", resolved=resolved)


def _named_features(table: DataTable, fitter: Fitter) -> dict[str, str]:
    """The --field for the columns that the first table gives, so that a later table may have them in another order."""
    options = fitter.options
    if options.field or options.rename or len(fitter.required) > 1 or not table.has_header:
        return {}
    (_, columns), *optional = _columns(table, table.label_column(options.labels), fitter)
    names = [table.names[column] for column in columns]
    is_plain = all("," not in name and len(table.named(name)) == 1 for name in names)
    return {"field": ",".join(names)} if is_plain and names and not optional else {}


def _columns(table: DataTable, label: list[int], fitter: Fitter) -> Columns:
    """Those of --field, or those named after the inputs, or else all but the labels."""
    where, field = str(table.path), fitter.options.field
    others = [column for column, name in enumerate(table.names) if name and column not in label]
    if field:
        chosen = table.fields(field, label)
        if len(fitter.required) == 1:
            return [(fitter.required[0], chosen)]
        return [(spec, [at]) for spec, at in zip(fitter.by_position(len(chosen), where), chosen, strict=True)]
    names = [table.names[column] for column in others]
    if fitter.options.rename or any(spec.name in names and _fills(table, spec, fitter) for spec in fitter.required):
        found = fitter.match(names, where)
        return [(spec, [table.find(found[spec.name], "--rename")]) for spec in fitter.specs if spec.name in found]
    words = [table.names[column] for column in others if column not in table.numeric]
    if words or len(fitter.required) > 1:
        held = f"text in {listing(words)}" if words else table.listing()
        raise CalibError(
            f"{where} has {held}, and the model takes {', '.join(map(describe, fitter.required))}. For text, give the "
            "model's --tokenizer. For numbers, name their columns with --field A,B,C, or the labels' with --labels"
        )
    return [(fitter.required[0], others)]


def _fills(table: DataTable, spec: InputSpec, fitter: Fitter) -> bool:
    """Whether the column of an input's name is all of that input, and not one feature such as "x" in x, y, z."""
    return len(fitter.required) > 1 or table.has_lists or _row_shape(spec, fitter, 1) is not None


def _row_shape(spec: InputSpec, fitter: Fitter, size: int) -> tuple[int, ...] | None:
    """The shape in which so many values fill one row of an input, if they do. A picture may be stored flat."""
    if spec.shape is None:
        return 1, size
    dims = spec.shape[1:] if spec.name in fitter.batched else spec.shape
    fixed = tuple(dim for dim in dims if isinstance(dim, int))
    if len(fixed) == len(dims):
        return fixed if math.prod(fixed) == size else None
    return fitted_shape((size,), spec.shape)


def _feed(table: DataTable, row: dict[int, Any], inputs: Columns, fitter: Fitter, where: str) -> Feed:
    values = {}
    for spec, columns in inputs:
        if spec.dtype == object:
            array = np.array([row[column] for column in columns], object)
        else:
            numbers = [table.number(row[column], column, where) for column in columns]
            array = _joined(numbers, spec, where)
        if array.ndim == 1:
            if (shape := _row_shape(spec, fitter, array.size)) is None:
                raise CalibError(
                    f"{where} gives {array.size:,} value(s), from {listing([table.names[at] for at in columns])}, for "
                    f"the input {describe(spec)}. Name its columns with --field A,B,C, or the labels' with --labels"
                )
            array = array.reshape(shape)
        values[spec.name] = array
    return fitter.fit(values, where)


def _joined(numbers: list[Any], spec: InputSpec, where: str) -> Any:
    """Cells side by side. One cell of nested lists keeps its shape."""
    try:
        arrays = [np.atleast_1d(each) for each in numbers] if list in map(type, numbers) else [np.array(numbers)]
        array = arrays[0] if len(arrays) == 1 else np.concatenate(arrays)
    except ValueError as error:
        raise CalibError(f"{where}: the lists for the input {spec.name!r} differ in shape") from error
    # Whole numbers are counts, unless they are shaped as a picture: that must be refused until it is normalized.
    is_count = array.dtype.kind in "iu" and is_float(spec.dtype) and len(spec.shape or ()) <= 3
    return array.astype(np.float64) if is_count else array
