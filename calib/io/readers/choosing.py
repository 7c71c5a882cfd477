"""Which reader takes which data."""

import os
import re
from collections.abc import Callable, Collection, Iterable
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

from calib.core.errors import CalibError
from calib.io.readers import files, folders, iterables, lists, noise, samplefiles
from calib.io.readers.arrays import hdf5, rows
from calib.io.readers.fitting import Fitter
from calib.io.readers.images import decoding
from calib.io.readers.options import ARRAYS, IMAGES, TEXT
from calib.io.readers.source import DataSource
from calib.io.readers.text import passages


class Reader(NamedTuple):
    """One kind of file."""

    kind: str
    suffixes: Collection[str]
    options: Collection[str]
    read: Callable[[Path, Fitter], DataSource]
    applies: Callable[[Fitter], bool] = lambda _: True


READERS = [
    Reader("a .npy file", {".npy"}, ARRAYS - {"rename"}, rows.read_npy),
    Reader("an .npz file", {".npz"}, ARRAYS, rows.read_npz),
    Reader("an HDF5 file", {".h5", ".hdf5", ".hdf"}, ARRAYS, hdf5.read),
    Reader("text", {".txt"}, TEXT, passages.read, passages.is_wanted),
    Reader("JSON Lines", passages.JSON_LINES, TEXT, passages.read),
    Reader("a list of files", {".txt", ".lst", ".list"}, ARRAYS | IMAGES, lists.read),
    Reader("an image", decoding.SUFFIXES, IMAGES, samplefiles.read_one),
    Reader("a raw or .pb file", samplefiles.RAW | {".pb"}, ARRAYS, samplefiles.read_one),
]


def open_source(data: Any, fitter: Fitter) -> tuple[str, DataSource]:
    """A name for the data, and the data opened by its reader."""
    options = fitter.options
    if (data is None) == (options.random is None):
        raise CalibError("give DATA, or --random N for a smoke test" + ("" if data is None else ", but not both"))
    if data is None:
        options.only({"random"}, "--random")
        return "random", noise.read(fitter)
    if not isinstance(data, str | os.PathLike):
        return type(data).__name__, _from_python(data, fitter)
    if not os.fspath(data):
        raise CalibError("the path of the data is empty")
    path = Path(data)
    if loader := re.fullmatch(r"(.+\.py):(\w+)", str(path)):
        return files.label(path.name), iterables.read_loader(Path(loader[1]), loader[2], fitter, _from_python)
    if os.path.isdir(path):
        return files.label(Path(os.path.abspath(path)).name), folders.read(path, fitter)
    return files.label(path.name), _from_file(path, fitter)


def _from_python(data: Any, fitter: Fitter) -> DataSource:
    if fitter.options.tokenizer and isinstance(data, Iterable):
        return passages.read_strings(data, fitter)
    fitter.options.only(ARRAYS, "arrays from Python")
    return iterables.read(data, fitter)


def _from_file(path: Path, fitter: Fitter) -> DataSource:
    files.check(path)
    samplefiles.refuse_pickle(path)
    for reader in READERS:
        if path.suffix.lower() in reader.suffixes and reader.applies(fitter):
            fitter.options.only(reader.options, reader.kind)
            source = reader.read(path, fitter)
            return replace(source, files=source.files or [path])
    if path.suffix.lower() == ".py":
        raise CalibError(f"name the function that gives the samples, as in {path}:samples")
    raise CalibError(
        f"{path} is of no kind that can be read. Give a .npy, .npz, .h5, .txt or .jsonl file, "
        "a folder of images or arrays, or a loader.py:function"
    )
