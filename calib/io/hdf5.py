"""Open HDF5 files without getting in h5py's way, and write them whole or not at all."""

import atexit
import io
import mmap
import os
import re
import struct
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import h5py

from calib.io import atomic, interrupts


class _ReadStream(io.BufferedReader):
    """Lives as long as HDF5 has any object of the file open, and then closes without a ResourceWarning."""

    __del__ = io.BufferedReader.close


def open_to_read(path: Path, **cache: int) -> h5py.File:
    """Open a file that h5py may also have open, in any mode and any process. `cache` is passed to `h5py.File`.

    Given a name, HDF5 shares one handle and one cache among all who open the file in a process. It refuses those whose
    mode or locking differs from the first one's, and files that are marked as open for writing. Given a Python stream
    it does none of that, but it cannot follow a link to another file: for that, see `open_with_links`.
    """
    _flush_writers(path)
    return h5py.File(_ReadStream(io.FileIO(path)), "r", **cache)


def open_with_links(path: Path, **cache: int) -> h5py.File:
    """Open a file that has external links or virtual arrays. Close it soon: until then, later opens share its cache."""
    _flush_writers(path)
    # No handle is shared between drivers, and h5py's default is "sec2".
    return h5py.File(path, "r", driver="stdio", locking=False, **cache)


def check_heaps(path: Path) -> None:
    """Raise a ValueError if the objects in one of a file's global heaps do not add up to its size.

    These heaps hold all text of variable length. They have no checksum, and HDF5 can loop forever in a damaged one.
    """
    header = struct.Struct("<H6xQ")  # An object's number and size. The heap's own header has its size in that place.
    with path.open("rb") as file, mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as content:
        for start in [found.start() for found in re.finditer(rb"GCOL\x01\0\0\0.{8}", content, re.DOTALL)]:
            position, end = start + header.size, min(start + header.unpack_from(content, start)[1], len(content))
            while position + header.size <= end:
                number, size = header.unpack_from(content, position)
                # Objects are padded to 8 bytes. Number 0 is the free space, whose size includes its header.
                step = header.size + (size + 7) // 8 * 8 if number else size
                if not 0 < step <= end - position:
                    raise ValueError(f"the text at byte {position:,} has an impossible size")
                position += step


@atexit.register
def _close_streams() -> None:
    """HDF5 would close them once Python has shut down, which crashes the process."""
    for handle in h5py.h5f.get_obj_ids(types=h5py.h5f.OBJ_ALL & ~h5py.h5f.OBJ_DATATYPE):
        # h5py names such a file after its stream.
        if handle.valid and _ReadStream.__name__.encode() in h5py.h5f.get_name(handle):
            h5py.File(h5py.h5i.get_file_id(handle)).close()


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
def creating(path: Path, libver: tuple[str, str] | None = None) -> Iterator[h5py.File]:
    """Give an empty file, which becomes `path` if the block ends well. A failed write is a CalibError at its end.

    A signal's exception would be such a failed write, so signals wait: a long block should call `interrupts.check`.
    """
    with atomic.replacing(path) as temporary, interrupts.only_at_checks():
        raw = _Unfailing(temporary, "w+")
        try:
            with io.BufferedRandom(raw) as stream, h5py.File(stream, "w", libver=libver) as file:
                yield file
        finally:
            if raw.errno:
                raise OSError(raw.errno, os.strerror(raw.errno))
