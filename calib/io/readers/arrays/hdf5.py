"""HDF5: arrays named after the inputs, or ONE's `/value/<sample>/<input>`."""

from dataclasses import replace
from functools import partial
from itertools import count
from pathlib import Path
from typing import Any

import h5py
import numpy as np
from numpy.typing import NDArray

from calib.core import arguments
from calib.core.dataset import Feed
from calib.core.errors import CalibError
from calib.io.hdf5 import open_to_read, open_with_links
from calib.io.readers import files, limits
from calib.io.readers.arrays import npy, raw, rows
from calib.io.readers.fitting import Fitter
from calib.io.readers.source import DataItem, DataSource

_KIND = "an HDF5 file"
# A compressed chunk spans many rows, and would be unpacked again for each if the cache did not hold a row's chunks.
_CACHE = {"rdcc_nbytes": 128 << 20, "rdcc_nslots": 20_011}


def read(path: Path, fitter: Fitter) -> DataSource:
    """Either layout. The file closes when the running public function returns, or else with the source."""
    with files.reading(path, _KIND):
        file = open_to_read(path, **_CACHE)
        if linked := _refers_to_other_files(file):
            file = open_with_links(path, **_CACHE)
        _close_later(file)
        if isinstance(value := file.get("value"), h5py.Group) and all(map(str.isdecimal, value)):
            return _numbered(value, path, fitter)
        parts = [path]

        def open_array(key: str) -> Any:
            stored, holders = file[key], [path]
            if linked:
                _close_later(stored.file)
                holders = _parts(stored)
                parts.extend(holders)
            array = _Rows(stored, f"{path}, array {key!r}", [files.ChangeWatch(each) for each in holders])
            return array[()] if array.nbytes <= npy.SMALL_BYTES else array

        source = rows.from_named(_array_names(file, path), open_array, str(path), fitter)
    return replace(source, files=list(dict.fromkeys(parts)))


def _close_later(file: h5py.File) -> None:
    if cleanup := arguments.cleanup.get(None):
        cleanup.callback(file.close)


def _refers_to_other_files(file: h5py.File) -> bool:
    """Judged by the first links only, so that a file that is past the limits is still refused quickly."""
    seen = count(1)

    def verdict(name: str, link: object) -> str | None:
        if next(seen) > limits.ARRAYS or name.count("/") > limits.DEPTH:
            return "no"
        is_virtual = isinstance(link, h5py.HardLink) and getattr(file[name], "is_virtual", False)
        return "yes" if is_virtual or isinstance(link, h5py.ExternalLink) else None

    return bool(file.visititems_links(verdict) == "yes")


def _parts(array: h5py.Dataset) -> list[Path]:
    """The files that hold an array. HDF5 would read zeros for a virtual array's file that it cannot open."""
    parts = [holder := Path(array.file.filename)]
    for name in {source.file_name for source in array.virtual_sources()} - {"."} if array.is_virtual else ():
        places = (holder.parent / name, Path(name), holder.parent / Path(name).name)
        if not (present := [place for place in places if place.is_file()]):
            raise CalibError(f"{holder} keeps the array {array.name!r} in {name}, which is missing")
        try:
            open_with_links(present[0]).close()
        except OSError as error:
            problem = "is damaged, or is open for writing"
            raise CalibError(f"{holder} keeps the array {array.name!r} in {name}, which {problem}") from error
        parts += present
    return parts


class _Rows:
    def __init__(self, array: h5py.Dataset, where: str, watches: list[files.ChangeWatch]) -> None:
        self.shape, self.dtype, self.nbytes = array.shape, array.dtype, array.nbytes
        self._array, self._where, self._watches = array, where, watches

    def __getitem__(self, rows: slice | tuple[()]) -> NDArray[Any]:
        with files.reading(self._where, "an HDF5 array"):
            values = np.asarray(self._array[rows])
        for watch in self._watches:
            watch.check()
        return values


def _array_names(file: h5py.File, path: Path) -> list[str]:
    names: list[str] = []

    def is_too_much(name: str) -> bool | None:
        names.append(name)
        return len(names) > limits.ARRAYS or name.count("/") > limits.DEPTH or None

    if file.visit_links(is_too_much):
        limits.check(str(path), len(names), limits.ARRAYS, "arrays and groups or more")
        limits.check(str(path), names[-1].count("/"), limits.DEPTH, "levels of groups or more")
    return [name for name in names if isinstance(file.get(name), h5py.Dataset)]


def _numbered(value: h5py.Group, path: Path, fitter: Fitter) -> DataSource:
    samples, is_raw = sorted(value, key=int), "rawData" in value.attrs
    if fitter.options.labels:
        raise CalibError(f"{path} is in ONE's layout, which has no labels: give --labels a .npy file of them")
    watch = files.ChangeWatch(path)

    def load(sample: str, where: str) -> Feed:
        with files.reading(where, "a sample of ONE's HDF5"):
            group = value[sample]
            if not isinstance(group, h5py.Group) or set(group) != set(map(str, range(len(group)))):
                raise CalibError(f"{where} must be a group of arrays that are named 0, 1 and so on, one for each input")
            stored = [group[str(position)] for position in range(len(group))]
            limits.check(where, sum(array.nbytes for array in stored), limits.SAMPLE_BYTES, "bytes")
            read = [np.asarray(array[()]) for array in stored]
        watch.check()
        values: dict[str, Any] = {}
        for spec, array in zip(fitter.by_position(len(read), where), read, strict=True):
            values |= raw.unpack(array.tobytes(), [spec], fitter, where) if is_raw else {spec.name: array}
        return fitter.fit(values, where)

    def item(position: int) -> DataItem:
        name = f"/value/{samples[position]}"
        where = f"{path}, {name}"
        return DataItem(name, where, partial(load, samples[position], where))

    return DataSource(item, len(samples))
