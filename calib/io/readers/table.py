"""Which reader takes which data."""

import os
import re
from collections.abc import Callable, Collection
from pathlib import Path
from typing import Any, NamedTuple

from calib.core.errors import CalibError
from calib.io.readers import arrays, files, iterables
from calib.io.readers.fitting import Fitter
from calib.io.readers.options import ARRAYS
from calib.io.readers.source import Source


class Reader(NamedTuple):
    """One kind of file."""

    kind: str
    suffixes: Collection[str]
    options: Collection[str]
    read: Callable[[Path, Fitter], Source]


READERS = [
    Reader("a .npy file", {".npy"}, ARRAYS - {"rename"}, arrays.read_npy),
    Reader("an .npz file", {".npz"}, ARRAYS, arrays.read_npz),
]


def open_source(data: Any, fitter: Fitter) -> tuple[str, Source]:
    """A name for the data, and the data opened by its reader."""
    if not isinstance(data, str | os.PathLike):
        return type(data).__name__, iterables.read(data, fitter)
    path = Path(data)
    if loader := re.fullmatch(r"(.+\.py):(\w+)", str(path)):
        return path.name, iterables.read_loader(Path(loader[1]), loader[2], fitter)
    files.check(path)
    for reader in READERS:
        if path.suffix.lower() in reader.suffixes:
            return path.name, reader.read(path, fitter)
    raise CalibError(f"{path} is of no kind that can be read")
