"""The dump's HDF5 format, which docs/format.md describes."""

import json
from collections.abc import Iterable, Sequence
from itertools import pairwise
from pathlib import Path
from typing import Any

import h5py
import numpy as np
from numpy.typing import NDArray

from calib.core import shapes
from calib.core.catalog import Catalog, ModelInfo, SubgraphInfo, TensorInfo
from calib.core.dataset import DatasetInfo
from calib.core.dump import Dump
from calib.core.errors import CalibError
from calib.core.histogram import EMPTY, Histogram
from calib.core.keys import Key
from calib.core.samples import SampleRows
from calib.core.sensitivity import Sensitivity
from calib.core.totals import Totals
from calib.io.hdf5 import creating, open_to_read

FORMAT, VERSION = "calib", 1
NO_AXIS = -128
EAGER_BYTES = 16 << 20
"""Per-sample extremes up to this size are read at once, so that the file need not stay open."""

_COUNTS = ("count", "nan_count", "inf_count")
_TENSOR_TYPES = Key.__annotations__ | TensorInfo.__annotations__ | {"channel_axis": int}
del _TENSOR_TYPES["key"]
_SAMPLE_TYPES = {"label": h5py.string_dtype(), "digest": np.uint64, "extremes": float, "unmasked_min": float}


def write(path: Path, dump: Dump, blocks: Iterable[SampleRows] | None = None) -> None:
    """Write atomically. `blocks` streams the per-sample rows in place of `dump.samples`."""
    catalog, totals = dump.catalog, dump.totals
    with creating(path) as file:
        file.attrs.update(
            format=FORMAT, version=VERSION, options=json.dumps(dump.options), versions=json.dumps(dump.versions)
        )
        _write_table(file, "models", ModelInfo.__annotations__, catalog.models)
        _write_table(file, "datasets", DatasetInfo.__annotations__, dump.datasets)
        _write_table(file, "subgraphs", SubgraphInfo.__annotations__, catalog.subgraphs)
        _write_table(file, "tensors", _TENSOR_TYPES, [_flatten(tensor) for tensor in catalog.tensors])
        _write_table(file, "skipped", _TENSOR_TYPES, [_flatten(tensor) for tensor in catalog.skipped])
        file["outputs"] = np.array([(*key, row) for key, row in catalog.outputs.items()], np.int64).reshape(-1, 4)
        file["subgraphs/executions"] = totals.executions
        file["tensors/min"], file["tensors/max"] = totals.extremes.T
        for name, column in zip(_COUNTS, totals.counts.T, strict=True):
            file["tensors"][name] = column
        if dump.probe is not None:
            file["tensors/probe"] = dump.probe
        file["histograms/offsets"] = np.cumsum([0, *(len(histogram.bins) for histogram in totals.histograms)])
        file["histograms/bins"], file["histograms/counts"] = map(
            np.concatenate, zip(EMPTY, *totals.histograms, strict=True)
        )
        file["channels/offsets"] = np.cumsum([0, *map(len, totals.channels)])
        file["channels/extremes"] = np.concatenate([np.empty((0, 2)), *totals.channels])
        if totals.moments is not None:
            file["channels/moments"] = np.concatenate([np.empty((0, 3)), *totals.moments])
        if totals.shapes is not None:
            file.attrs["shapes"] = json.dumps(totals.shapes)
        if dump.sensitivity:
            file["tensors/gain"], file["tensors/rounded"] = dump.sensitivity.gain, dump.sensitivity.rounded
        _write_samples(file.create_group("samples"), catalog, dump.samples.blocks() if blocks is None else blocks)


def read(path: Path) -> Dump:
    """Read a dump. Large per-sample columns stay in the file, which is held open even if it is later replaced."""
    try:
        file = open_to_read(path, rdcc_nbytes=64 << 20, rdcc_nslots=100_003)
        if file.attrs.get("format") != FORMAT:
            raise CalibError(f"{path} is an HDF5 file, but not a dump that `calib record` wrote")
        if file.attrs["version"] > VERSION:
            raise CalibError(f"{path} has format version {file.attrs['version']}, past {VERSION}: upgrade calib")
        return _read(file)
    except (OSError, KeyError, ValueError, TypeError, RuntimeError) as error:
        raise CalibError(f"{path} is cut off, damaged or not a dump: {error}") from error


def _read(file: h5py.File) -> Dump:
    catalog = Catalog(
        [ModelInfo(*row) for row in _read_table(file["models"], ModelInfo._fields)],
        [SubgraphInfo(*row) for row in _read_table(file["subgraphs"], SubgraphInfo._fields)],
        _read_tensors(file["tensors"]),
        _read_tensors(file["skipped"]),
        {(model, subgraph, io): row for model, subgraph, io, row in file["outputs"][:].tolist()},
    )
    tensors = file["tensors"]
    bins, counts = (_read_ragged(file["histograms"], name) for name in ("bins", "counts"))
    totals = Totals(
        np.stack([tensors["min"][:], tensors["max"][:]], axis=1),
        np.stack([tensors[name][:] for name in _COUNTS], axis=1),
        [Histogram(*row) for row in zip(bins, counts, strict=True)],
        _read_ragged(file["channels"], "extremes"),
        file["subgraphs/executions"][:],
        _read_ragged(file["channels"], "moments") if "moments" in file["channels"] else None,
        shapes.from_json(json.loads(file.attrs.get("shapes", "null"))),
    )
    stored = file["samples"]
    lazy = ("label", "extremes", "unmasked_min") if stored["extremes"].nbytes > EAGER_BYTES else ()
    columns = {name: _decoded(stored[name]) for name in SampleRows.__annotations__}
    samples = SampleRows(**{name: column if name in lazy else column[:] for name, column in columns.items()})
    if samples.extremes.shape != (len(samples), len(catalog.tensors), 2) or len(bins) != len(catalog.tensors):
        raise ValueError("its tables differ in length")
    return Dump(
        catalog,
        totals,
        samples,
        [DatasetInfo(*row) for row in _read_table(file["datasets"], DatasetInfo._fields)],
        json.loads(file.attrs["options"]),
        json.loads(file.attrs["versions"]),
        tensors["probe"][:] if "probe" in tensors else None,
        Sensitivity(tensors["gain"][:], tensors["rounded"][:]) if "gain" in tensors else None,
    )


def _flatten(tensor: TensorInfo) -> tuple[Any, ...]:
    _, *rest = tensor._replace(channel_axis=NO_AXIS) if tensor.channel_axis is None else tensor
    return (*tensor.key, *rest)


def _read_tensors(group: h5py.Group) -> list[TensorInfo]:
    marked = "layer_input" in group
    tensors = []
    for row in _read_table(group, [column for column in _TENSOR_TYPES if marked or column != "layer_input"]):
        tensor = TensorInfo(Key(*row[:5]), *row[5:])
        if tensor.channel_axis == NO_AXIS:
            tensor = tensor._replace(channel_axis=None)
        elif not marked:  # In version 1, only the inputs of layers have channels.
            tensor = tensor._replace(layer_input=True)
        tensors.append(tensor)
    return tensors


def _write_table(file: h5py.File, name: str, types: dict[str, Any], rows: Sequence[tuple[Any, ...]]) -> None:
    group = file.create_group(name)
    for position, (column, kind) in enumerate(types.items()):
        values = [row[position] for row in rows]
        group[column] = _encoded(values) if kind is str else np.array(values, kind)


def _read_table(group: h5py.Group, columns: Iterable[str]) -> Iterable[tuple[Any, ...]]:
    return zip(*(_decoded(group[column])[:].tolist() for column in columns), strict=True)


def _read_ragged(group: h5py.Group, name: str) -> list[NDArray[Any]]:
    values = group[name][:]
    return [values[start:stop] for start, stop in pairwise(group["offsets"][:].tolist())]


def _write_samples(group: h5py.Group, catalog: Catalog, blocks: Iterable[SampleRows]) -> None:
    row_shapes = {"extremes": (len(catalog.tensors), 2), "unmasked_min": (len(catalog.masked),)}
    for name in SampleRows.__annotations__:
        shape = row_shapes.get(name, ())
        chunks = (64, *(min(max(size, 1), 64) for size in shape)) if shape else (512,)
        dtype = _SAMPLE_TYPES.get(name, np.int64)
        group.create_dataset(name, (0, *shape), dtype, maxshape=(None,) * len(chunks), chunks=chunks)
    for block in blocks:
        for name, column in block.columns().items():
            dataset = group[name]
            start = len(dataset)
            dataset.resize(start + len(block), axis=0)
            dataset[start:] = _encoded(column[:]) if name == "label" else column[:]


def _encoded(texts: Iterable[str]) -> NDArray[Any]:
    # A file's name need not be valid Unicode.
    return np.array([text.encode(errors="backslashreplace") for text in texts], h5py.string_dtype())


def _decoded(dataset: h5py.Dataset) -> Any:
    return dataset.asstr() if h5py.check_string_dtype(dataset.dtype) else dataset
