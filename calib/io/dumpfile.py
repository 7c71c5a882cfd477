"""The dump's HDF5 format, which docs/format.md describes."""

import json
from collections.abc import Iterable, Mapping, Sequence
from itertools import pairwise
from pathlib import Path
from typing import Any

import h5py
import numpy as np
from numpy.typing import NDArray

from calib.core import blocks, consistency, shapes
from calib.core.catalog import Catalog, ModelInfo, SubgraphInfo, TensorInfo
from calib.core.dataset import DatasetInfo
from calib.core.dump import Dump
from calib.core.errors import CalibError
from calib.core.histogram import EMPTY, Histogram
from calib.core.keys import Key
from calib.core.samples import SampleRows
from calib.core.sensitivity import Sensitivity
from calib.core.totals import Totals
from calib.io import columns
from calib.io.columns import FLAGS, FLOATS, INTEGERS, TEXT, Shape, StoredColumn
from calib.io.hdf5 import check_heaps, creating, open_to_read

FORMAT, VERSION = "calib", 2
HDF5_LAYOUT = ("v110", "v110")
"""The oldest in which HDF5 keeps checksums of all its own structures."""
NO_AXIS = -128
EAGER_BYTES = 16 << 20
"""Per-sample extremes up to this size are read at once, so that the file need not stay open."""

_COUNTS = ("count", "nan_count", "inf_count")
_TENSOR_TYPES = Key.__annotations__ | TensorInfo.__annotations__ | {"channel_axis": int}
del _TENSOR_TYPES["key"]
_KINDS = {int: INTEGERS, bool: FLAGS, str: TEXT}


def write(path: Path, dump: Dump, rows: Iterable[SampleRows] | None = None) -> None:
    """Write atomically. `rows` streams the per-sample rows in place of `dump.samples`."""
    catalog = dump.catalog
    with creating(path, HDF5_LAYOUT) as file:
        file.attrs.update(format=FORMAT, version=VERSION)
        described = {"options": dump.options, "versions": dump.versions, "shapes": dump.totals.shapes}
        file.attrs.update({name: np.bytes_(json.dumps(value)) for name, value in described.items()})
        whole = {
            **_table("models", ModelInfo.__annotations__, catalog.models),
            **_table("datasets", DatasetInfo.__annotations__, dump.datasets),
            **_table("subgraphs", SubgraphInfo.__annotations__, catalog.subgraphs),
            **_table("tensors", _TENSOR_TYPES, [_flatten(tensor) for tensor in catalog.tensors]),
            **_table("skipped", _TENSOR_TYPES, [_flatten(tensor) for tensor in catalog.skipped]),
            "outputs": np.array([(*key, row) for key, row in catalog.outputs.items()], np.int64).reshape(-1, 4),
            **_statistics(dump),
        }
        for name, values in whole.items():
            columns.write(file, name, values)
        group = file.create_group("samples")
        for block in dump.samples.blocks() if rows is None else rows:
            _append_samples(group, block)
        if not len(group):
            _append_samples(group, blocks.empty(catalog))


def _table(name: str, types: Mapping[str, Any], rows: Sequence[tuple[Any, ...]]) -> dict[str, NDArray[Any]]:
    table = {}
    for position, (column, kind) in enumerate(types.items()):
        values = [row[position] for row in rows]
        table[f"{name}/{column}"] = columns.encoded(values) if kind is str else np.array(values, kind)
    return table


def _flatten(tensor: TensorInfo) -> tuple[Any, ...]:
    _, *rest = tensor._replace(channel_axis=NO_AXIS) if tensor.channel_axis is None else tensor
    return (*tensor.key, *rest)


def _statistics(dump: Dump) -> dict[str, NDArray[Any]]:
    totals = dump.totals
    bins, counts = map(np.concatenate, zip(EMPTY, *totals.histograms, strict=True))
    arrays = {
        "subgraphs/executions": totals.executions,
        "tensors/min": totals.extremes[:, 0],
        "tensors/max": totals.extremes[:, 1],
        **{f"tensors/{name}": column for name, column in zip(_COUNTS, totals.counts.T, strict=True)},
        "histograms/offsets": np.cumsum([0, *(len(histogram.bins) for histogram in totals.histograms)]),
        "histograms/bins": bins,
        "histograms/counts": counts,
        "channels/offsets": np.cumsum([0, *map(len, totals.channels)]),
        "channels/extremes": np.concatenate([np.empty((0, 2)), *totals.channels]),
    }
    if totals.moments is not None:
        arrays["channels/moments"] = np.concatenate([np.empty((0, 3)), *totals.moments])
    if dump.probe is not None:
        arrays["tensors/probe"] = dump.probe
    if dump.sensitivity:
        arrays |= {"tensors/gain": dump.sensitivity.gain, "tensors/rounded": dump.sensitivity.rounded}
    return arrays


def _append_samples(group: h5py.Group, block: SampleRows) -> None:
    for name, column in block.columns().items():
        columns.append(group, name, columns.encoded(column[:]) if name == "label" else column[:])


def read(path: Path) -> Dump:
    """Read a dump. Large per-sample columns stay in the file, which is held open even if it is later replaced."""
    with columns.reading(path):
        file = open_to_read(path, rdcc_nbytes=64 << 20, rdcc_nslots=100_003)
        if not is_dump(file):
            raise CalibError(f"{path} is an HDF5 file, but not a dump that `calib record` wrote")
        if file.attrs["version"] > VERSION:
            raise CalibError(f"{path} has format version {file.attrs['version']}, past {VERSION}: upgrade calib")
        if file.attrs["version"] < 2:  # Later versions have no text of variable length that needs to be read.
            check_heaps(path)
        dump = _DumpReader(path, file).dump()
        consistency.check(dump)
        return dump


def is_dump(file: h5py.File) -> bool:
    """Whether an HDF5 file says that it is a dump, of any version."""
    # The text of `format` is the one part that has no checksum, and HDF5 can loop forever on damage to it.
    if "format" in file.attrs and "version" in file.attrs and "tensors" in file and "histograms" in file:
        return True
    return str(file.attrs.get("format")) == FORMAT


class _DumpReader:
    """Reads each column only after its shape has been checked against those before it."""

    def __init__(self, path: Path, file: h5py.File) -> None:
        self._path, self._file = path, file

    def dump(self) -> Dump:
        catalog = Catalog(
            [ModelInfo(*row) for row in self._table("models", ModelInfo.__annotations__)],
            [SubgraphInfo(*row) for row in self._table("subgraphs", SubgraphInfo.__annotations__)],
            self._tensors("tensors"),
            self._tensors("skipped"),
            {(model, graph, io): row for model, graph, io, row in self._read("outputs", INTEGERS, None, 4).tolist()},
        )
        rows, sensitivity = len(catalog.tensors), None
        if "tensors/gain" in self._file:
            gain, rounded = self._read("tensors/gain", FLOATS, rows), self._read("tensors/rounded", FLAGS, rows)
            sensitivity = Sensitivity(gain, rounded)
        return Dump(
            catalog,
            self._totals(catalog),
            self._samples(catalog),
            [DatasetInfo(*row) for row in self._table("datasets", DatasetInfo.__annotations__)],
            self._json("options"),
            self._json("versions"),
            self._read("tensors/probe", FLOATS, rows, None) if "tensors/probe" in self._file else None,
            sensitivity,
        )

    def _totals(self, catalog: Catalog) -> Totals:
        rows = len(catalog.tensors)
        bins, counts = (self._ragged("histograms", name, INTEGERS, rows) for name in ("bins", "counts"))
        return Totals(
            np.stack([self._read(f"tensors/{name}", FLOATS, rows) for name in ("min", "max")], axis=1),
            np.stack([self._read(f"tensors/{name}", INTEGERS, rows) for name in _COUNTS], axis=1),
            [Histogram(*row) for row in zip(bins, counts, strict=True)],
            self._ragged("channels", "extremes", FLOATS, rows, 2),
            self._read("subgraphs/executions", INTEGERS, len(catalog.subgraphs)),
            self._ragged("channels", "moments", FLOATS, rows, 3) if "channels/moments" in self._file else None,
            shapes.from_json(self._json("shapes")) if "shapes" in self._file.attrs else None,
        )

    def _samples(self, catalog: Catalog) -> SampleRows:
        [count] = self._column("samples/index", INTEGERS, (None,)).shape
        wide: dict[str, tuple[str, Shape]] = {
            "label": (TEXT, (count,)),
            "extremes": (FLOATS, (count, len(catalog.tensors), 2)),
            "unmasked_min": (FLOATS, (count, len(catalog.masked))),
        }
        stored = {
            name: self._column(f"samples/{name}", *wide.get(name, (INTEGERS, (count,))))
            for name in SampleRows.__annotations__
        }
        lazy = wide if self._file["samples/extremes"].nbytes > EAGER_BYTES else ()
        held: dict[str, Any] = {name: column if name in lazy else column[:] for name, column in stored.items()}
        return SampleRows(**held)

    def _tensors(self, name: str) -> list[TensorInfo]:
        marked = f"{name}/layer_input" in self._file
        types = {column: kind for column, kind in _TENSOR_TYPES.items() if marked or column != "layer_input"}
        tensors = []
        for row in self._table(name, types):
            tensor = TensorInfo(Key(*row[:5]), *row[5:])
            if tensor.channel_axis == NO_AXIS:
                tensor = tensor._replace(channel_axis=None)
            elif not marked:  # In version 1, only the inputs of layers have channels.
                tensor = tensor._replace(layer_input=True)
            tensors.append(tensor)
        return tensors

    def _table(self, name: str, types: Mapping[str, Any]) -> Iterable[tuple[Any, ...]]:
        table: list[list[Any]] = []
        for column, kind in types.items():
            table.append(self._read(f"{name}/{column}", _KINDS[kind], len(table[0]) if table else None).tolist())
        return zip(*table, strict=True)

    def _ragged(self, group: str, name: str, kinds: str, rows: int, *width: int) -> list[NDArray[Any]]:
        offsets = self._read(f"{group}/offsets", INTEGERS, rows + 1).tolist()
        if offsets[0] or offsets != sorted(offsets):
            raise ValueError(f"{group}/offsets do not ascend from 0")
        values = self._read(f"{group}/{name}", kinds, offsets[-1], *width)
        return [values[start:stop] for start, stop in pairwise(offsets)]

    def _json(self, name: str) -> Any:
        try:
            return json.loads(self._file.attrs[name])
        except (ValueError, TypeError) as error:
            raise ValueError(f"its {name} are not JSON ({error})") from error

    def _read(self, name: str, kinds: str, *shape: int | None) -> NDArray[Any]:
        values: NDArray[Any] = self._column(name, kinds, shape)[:]
        return values

    def _column(self, name: str, kinds: str, shape: Shape) -> StoredColumn:
        return StoredColumn(self._path, self._file, name, kinds, shape)
