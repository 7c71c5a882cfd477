"""Open HDF5 files without getting in h5py's way, and write them whole or not at all."""

import io
import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import h5py

from calib.io import atomic, interrupts


def open_to_read(path: Path, **cache: int) -> h5py.File:
    """Open a file that the user's own code may also open, before or after, in any mode. `cache` is for `h5py.File`.

    Within a process, HDF5 shares one handle among all who open a file with the same driver, and refuses those whose
    mode or locking differs from the first one's. So this uses the driver "stdio", where h5py's default is "sec2".
    """
    _flush_writers(path)
    return h5py.File(path, "r", driver="stdio", locking=False, **cache)


def _flush_writers(path: Path) -> None:
    """Bring to disk what this process has written to `path` through a handle that is still open."""
    for handle in h5py.h5f.get_obj_ids(types=h5py.h5f.OBJ_FILE):
        writable = handle.get_intent() & h5py.h5f.ACC_RDWR
        on_disk = writable and handle.get_access_plist().get_driver() == h5py.h5fd.SEC2
        if on_disk and os.path.samestat(os.fstat(handle.get_vfd_handle()), path.stat()):
            h5py.h5f.flush(handle)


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
    """Give an empty file, which becomes `path` if the block ends well. A failed write is a CalibError at its end.

    A signal's exception would be such a failed write, so signals wait: a long block should call `interrupts.check`.
    """
    with atomic.replacing(path) as temporary, interrupts.only_at_checks():
        raw = _Unfailing(temporary, "w+")
        try:
            with io.BufferedRandom(raw) as stream, h5py.File(stream, "w") as file:
                yield file
        finally:
            if raw.errno:
                raise OSError(raw.errno, os.strerror(raw.errno))
