"""Write an HDF5 file whole or not at all, even on a full disk."""

import io
import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import h5py

from calib.io.atomic import replacing


class _Unfailing(io.FileIO):
    """Keeps errors to itself. The HDF5 library crashes the process if a write fails while it closes something."""

    errno: int | None = None

    def write(self, data: Any, /) -> int:
        try:
            return super().write(data)
        except OSError as error:
            self.errno = error.errno
            return len(data)

    def truncate(self, size: int | None = None, /) -> int:
        try:
            return super().truncate(size)
        except OSError as error:
            self.errno = error.errno
            return 0


@contextmanager
def creating(path: Path) -> Iterator[h5py.File]:
    """Give an empty file, which becomes `path` if the block ends well. A failed write is a CalibError at its end."""
    with replacing(path) as temporary:
        raw = _Unfailing(temporary, "w+")
        try:
            with io.BufferedRandom(raw) as stream, h5py.File(stream, "w") as file:
                yield file
        finally:
            if raw.errno:
                raise OSError(raw.errno, os.strerror(raw.errno))
