"""Samsung ONE's min/max HDF5: each sample's extremes, from which ONE chooses ranges itself."""

from collections.abc import Sequence
from pathlib import Path

import h5py
import numpy as np

from calib.core import totals
from calib.core.dump import Tensor
from calib.core.histogram import Floats
from calib.core.ranges import real_values
from calib.core.ranges.grid import LARGEST
from calib.core.ranges.masks import reach
from calib.io import hdf5, interrupts
from calib.io.exports.entry import ExportEntry
from calib.io.minmaxfile import PREFIXES


def recognizes(path: Path) -> bool:
    """Whether calib wrote the file. ONE's files of input data also have a group "value", but no names."""
    if not h5py.is_hdf5(path):
        return False
    with hdf5.open_to_read(path) as file:
        names = file.get("name")
        named = isinstance(names, h5py.Group) and all(name.startswith("model_") for name in names)
        return named and set(file) <= {"name", "value"}


def write(path: Path, entries: Sequence[ExportEntry]) -> None:
    """The format has no place for an operation's later outputs. A run lacks the tensors that it gave no value."""
    placed = [
        entry for entry in entries if entry.tensors and entry.info.key.kind in PREFIXES and not entry.info.key.output
    ]
    space = h5py.h5s.create_simple((2,))
    with hdf5.creating(path) as file:
        folders: dict[str, list[tuple[bytes, Floats]]] = {}
        for info, tensors, _ in placed:
            folder = f"model_{info.key.model}/subg_{info.key.subgraph}"
            leaf = f"{PREFIXES[info.key.kind]}_{info.key.position}"
            file.require_group(f"name/{folder}").attrs[leaf] = info.name
            extremes = totals.widest([_per_sample(tensor) for tensor in tensors])
            folders.setdefault(folder, []).append((leaf.encode(), extremes.clip(-LARGEST, LARGEST).astype("<f4")))
        dump = next(tensor for entry in entries for tensor in entry.tensors).dump
        for run in interrupts.checking(range(len(dump.samples))):
            for folder, leaves in folders.items():
                group = file.create_group(f"value/run_{run}/{folder}")
                for name, extremes in leaves:
                    if not np.isnan(extremes[run, 0]):
                        # h5py's high-level call costs several times as much, and there is one for each pair of numbers.
                        dataset = h5py.h5d.create(group.id, name, h5py.h5t.IEEE_F32LE, space)
                        dataset.write(space, space, extremes[run], h5py.h5t.IEEE_F32LE)


def _per_sample(tensor: Tensor) -> Floats:
    """With a mask's fill brought in, so that any range that ONE takes from these keeps the mask working."""
    extremes, real = tensor.per_sample, real_values(tensor)
    if real.fill:
        low, high = reach(real, (real.min or 0.0, real.max or 0.0))
        extremes = np.full_like(extremes, 0.0) if tensor.min is None else extremes.clip(low, high)
        extremes[~np.isnan(extremes[:, 0]), int(real.fill > 0)] = high if real.fill > 0 else low
    return extremes
