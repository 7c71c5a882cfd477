"""Which reader takes which data."""

import os
import re
from collections.abc import Callable, Collection, Iterable
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

from calib.core.errors import CalibError
from calib.io.readers import files, folders, iterables, labels, lists, noise, samplefiles
from calib.io.readers.arrays import hdf5, rows
from calib.io.readers.fitting import Fitter
from calib.io.readers.images import decoding
from calib.io.readers.options import ARRAYS, IMAGES, SOUND, TABLE, TEXT
from calib.io.readers.sound import clips
from calib.io.readers.source import DataKind, DataSource
from calib.io.readers.tables import numeric, opening
from calib.io.readers.text import encoding, passages


class FileReader(NamedTuple):
    """One kind of file."""

    title: str
    suffixes: Collection[str]
    options: Collection[str]
    read: Callable[[Path, Fitter], DataSource]
    applies: Callable[[Fitter], bool] = lambda _: True


_LISTS = frozenset({".txt", ".lst", ".list"})
READERS = [
    FileReader("a .npy file", {".npy"}, ARRAYS - {"rename", "labels"}, rows.read_npy),
    FileReader("an .npz file", {".npz"}, ARRAYS, rows.read_npz),
    FileReader("an HDF5 file", {".h5", ".hdf5", ".hdf"}, ARRAYS, hdf5.read),
    FileReader("text", passages.PLAIN | opening.SUFFIXES, TEXT, encoding.read, encoding.is_wanted),
    FileReader("JSON Lines", passages.JSON_LINES, TEXT, encoding.read),
    FileReader("a table of numbers", opening.SUFFIXES, TABLE, numeric.read),
    FileReader("a list of files", _LISTS, ARRAYS | IMAGES | SOUND, lists.read),
    FileReader("an image", decoding.SUFFIXES, IMAGES, samplefiles.read_one),
    FileReader("sound", clips.SUFFIXES, SOUND, samplefiles.read_one),
    FileReader("a raw or .pb file", samplefiles.RAW | {".pb"}, ARRAYS, samplefiles.read_one),
]


def open_source(data: Any, fitter: Fitter) -> tuple[str, DataSource]:
    """A name for the data, and the data opened by its reader."""
    options = fitter.options
    if options.labels and options.labels.lower().endswith(".npy") and data is not None:
        name, source = open_source(data, Fitter(fitter.model_specs, replace(options, labels=None)))
        return name, labels.from_array(source, Path(options.labels), fitter)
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
    if loader := _loader(path):
        return files.printable(path.name), iterables.read_loader(Path(loader[1]), loader[2], fitter, _from_python)
    if os.path.isdir(path):
        return files.printable(Path(os.path.abspath(path)).name), folders.read(path, fitter)
    return files.printable(path.name), _from_file(path, fitter)


def possible_kinds(data: Any, pattern: str | None = None) -> set[DataKind]:
    """What the data could be read as, told from names alone. Nothing is drawn from an iterable."""
    if isinstance(data, list | tuple) and data and passages.is_text(data[0]):
        return {"text"}
    if not isinstance(data, str | os.PathLike) or _loader(Path(data)):
        return set() if data is None else {"arrays"}
    path = Path(data)
    if os.path.isdir(path):
        return folders.possible_kinds(path, pattern)
    files.check(path)
    suffix = files.suffix(path)
    if suffix in _LISTS and (first := lists.first_file(path)):
        return {samplefiles.kind(first)}
    if suffix in opening.SUFFIXES:
        return {"text", "table"}
    return {"text" if suffix in passages.SUFFIXES else samplefiles.kind(path)}


def is_plain_text(data: Any, pattern: str | None = None) -> bool:
    """Whether data that is read as text is .txt files alone, which hold running text and not records."""
    if not isinstance(data, str | os.PathLike):
        return False
    paths = folders.text_files(Path(data), pattern) if os.path.isdir(data) else [Path(data)]
    return all(files.suffix(path) in passages.PLAIN for path in paths)


def _loader(path: Path) -> re.Match[str] | None:
    return re.fullmatch(r"(.+\.py):(\w+)", str(path))


def _from_python(data: Any, fitter: Fitter) -> DataSource:
    if fitter.options.tokenizer and isinstance(data, Iterable):
        return encoding.read_strings(data, fitter)
    fitter.options.only(ARRAYS, "arrays from Python")
    return iterables.read(data, fitter)


def _from_file(path: Path, fitter: Fitter) -> DataSource:
    files.check(path)
    samplefiles.refuse_pickle(path)
    for reader in READERS:
        if files.suffix(path) in reader.suffixes and reader.applies(fitter):
            fitter.options.only(reader.options, reader.title)
            source = reader.read(path, fitter)
            return replace(source, files=source.files or [path])
    if path.suffix.lower() == ".py":
        raise CalibError(f"name the function that gives the samples, as in {path}:samples")
    raise CalibError(
        f"{path} is of no kind that can be read. Give a .npy, .npz, .h5, .txt, .jsonl, .csv, .tsv or .parquet file, "
        "a folder of images, sound or arrays, or a loader.py:function"
    )
