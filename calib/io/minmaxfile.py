"""Read Samsung ONE's min/max HDF5, and the `minmax.bin` of its runtime, as dumps that hold only min and max."""

import re
import struct
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import h5py
import numpy as np
import xxhash

from calib.core import totals
from calib.core.catalog import Catalog, ModelInfo, SubgraphInfo, TensorInfo
from calib.core.dataset import DatasetInfo
from calib.core.dump import Dump
from calib.core.errors import CalibError
from calib.core.histogram import EMPTY
from calib.core.keys import Key
from calib.core.samples import SampleRows
from calib.io import hdf5

PREFIXES = {"inputs": "input", "ops": "op"}
MAGIC = struct.pack("<I", 0x4F4D4D44)
MAX_MODELS = 1024
MAX_SPARSENESS = 1000
"""How many (run, tensor) pairs there may be for each that the file holds, since a dump has room for them all."""

_KINDS = {prefix: kind for kind, prefix in PREFIXES.items()}
_RECORD = struct.Struct("<IIIff")
_Run = dict[Key, tuple[float, float]]


def read(path: Path) -> Dump | None:
    """The dump, or None if the file is in neither format."""
    try:
        with path.open("rb") as stream:
            if stream.read(len(MAGIC)) == MAGIC:
                return _dump(path, list(_binary_runs(stream.read())), {})
        if not h5py.is_hdf5(path):
            return None
        with hdf5.open_to_read(path) as file:
            if "value" not in file:
                return None
            return _dump(path, list(_hdf5_runs(file["value"])), _hdf5_names(file))
    except (OSError, KeyError, ValueError, TypeError, RuntimeError, struct.error) as error:
        raise CalibError(f"{path} is cut off, damaged, or neither a dump nor ONE's min/max file: {error}") from error


def _binary_runs(content: bytes) -> Iterator[_Run]:
    version, runs = struct.unpack_from("<II", content)
    if version != 1:
        raise ValueError(f"it has version {version}, and only version 1 is known")
    at = 8
    for _ in range(runs):
        counts, run = struct.unpack_from("<II", content, at), {}
        at += 8
        for kind, count in zip(("ops", "inputs"), counts, strict=True):
            for _ in range(count):
                model, subgraph, position, low, high = _RECORD.unpack_from(content, at)
                run[Key(kind, model, subgraph, position)] = low, high
                at += _RECORD.size
        yield run
    if at != len(content):
        raise ValueError(f"{len(content) - at:,} bytes follow its last run")


def _hdf5_runs(value: h5py.Group) -> Iterator[_Run]:
    pair = h5py.h5s.create_simple((2,))
    extremes = np.empty(2)
    for _, group in sorted(_numbered(value, "run"), key=lambda numbered: numbered[0]):
        run: _Run = {}
        for model, subgraph, leaves in _subgraphs(group):
            for leaf in leaves:
                dataset = h5py.h5d.open(leaves.id, leaf.encode())
                if dataset.shape != (2,):
                    raise ValueError(f"{leaves.name}/{leaf} is not a pair of numbers")
                dataset.read(pair, pair, extremes, h5py.h5t.NATIVE_DOUBLE)
                run[_key(model, subgraph, leaf)] = extremes[0], extremes[1]
        yield run


def _hdf5_names(file: h5py.File) -> dict[Key, str]:
    return {
        _key(model, subgraph, leaf): name.decode() if isinstance(name, bytes) else str(name)
        for model, subgraph, group in (_subgraphs(file["name"]) if "name" in file else ())
        for leaf, name in group.attrs.items()
    }


def _subgraphs(group: h5py.Group) -> Iterator[tuple[int, int, h5py.Group]]:
    for model, subgraphs in _numbered(group, "model"):
        for subgraph, leaves in _numbered(subgraphs, "subg"):
            yield model, subgraph, leaves


def _numbered(group: Any, prefix: str) -> Iterator[tuple[int, h5py.Group]]:
    for name in group if isinstance(group, h5py.Group) else [""]:
        if not re.fullmatch(rf"{prefix}_\d+", name) or not isinstance(group[name], h5py.Group):
            raise ValueError(f"{group.name} must hold groups named {prefix}_0, {prefix}_1 and so on, not {name!r}")
        yield int(name.removeprefix(f"{prefix}_")), group[name]


def _key(model: int, subgraph: int, leaf: str) -> Key:
    prefix, _, position = leaf.partition("_")
    if prefix not in _KINDS or not position.isdecimal():
        raise ValueError(f"{leaf!r} is not of the form op_0 or input_0")
    return Key(_KINDS[prefix], model, subgraph, int(position))


def _dump(path: Path, runs: list[_Run], names: dict[Key, str]) -> Dump:
    keys = sorted({key for run in runs for key in run}, key=lambda key: (key.model, key.subgraph, key))
    if not keys:
        raise ValueError("it holds no values")
    if keys[-1].model >= MAX_MODELS or max(max(key[2:]) for key in keys) >= 2**32:
        raise ValueError("it has an index that no package could have")
    if len(runs) * len(keys) > MAX_SPARSENESS * sum(map(len, runs)):
        raise ValueError("its runs have almost no tensors in common")
    rows = {key: row for row, key in enumerate(keys)}
    extremes = np.full((len(runs), len(keys), 2), np.nan)
    present = np.zeros(extremes.shape[:2], bool)
    for number, run in enumerate(runs):
        held = [rows[key] for key in run]
        extremes[number, held], present[number, held] = np.reshape(list(run.values()), (-1, 2)), True
    nan, inf = present & np.isnan(extremes).any(axis=2), np.isinf(extremes).any(axis=2)
    # The runtime leaves min above max for a tensor with no elements.
    finite = ~inf & (extremes[..., 0] <= extremes[..., 1])
    extremes[~finite] = np.nan
    subgraphs: dict[tuple[int, int], list[int]] = {}
    for key, row in rows.items():
        subgraphs.setdefault(key[1:3], []).append(row)
    catalog = Catalog(
        [ModelInfo(f"model_{model}", "") for model in range(keys[-1].model + 1)],
        [SubgraphInfo(m, s, 0 if s else -1, -1, "body" if s else "main", f"subg_{s}") for m, s in subgraphs],
        [TensorInfo(key, names.get(key) or _path_name(key)) for key in keys],
        [],
        {},
    )
    summed = totals.Totals(
        totals.widest(extremes),
        np.stack([flags.sum(axis=0) for flags in (finite, nan, inf)], axis=1).astype(np.uint64),
        [EMPTY] * len(keys),
        [np.empty((0, 2))] * len(keys),
        np.array([present[:, held].any(axis=1).sum() for held in subgraphs.values()], np.uint64),
    )
    zeros = np.zeros(len(runs), np.int64)
    samples = SampleRows(
        zeros,
        np.arange(len(runs)),
        np.array([f"run_{number}" for number in range(len(runs))], object),
        np.array([xxhash.xxh3_64_intdigest(row.tobytes()) for row in extremes], np.uint64),
        zeros,
        np.where((nan | inf).any(axis=1), (nan | inf).argmax(axis=1), -1),
        extremes,
        np.empty((len(runs), 0)),
    )
    dataset = DatasetInfo(path.name, xxhash.xxh3_128_hexdigest(extremes.tobytes()))
    return Dump(catalog, summed, samples, [dataset], {"minmax_only": True, "source": "one"})


def _path_name(key: Key) -> str:
    return f"model_{key.model}/subg_{key.subgraph}/{PREFIXES[key.kind]}_{key.position}"
