"""NumPy's files, read a row at a time. Pickles are never loaded."""

import math
import shutil
import struct
import tempfile
import threading
import weakref
import zipfile
from pathlib import Path
from typing import IO, Any, NamedTuple

import numpy as np
from numpy.lib import format as npy_format
from numpy.typing import NDArray

from calib.core.errors import CalibError
from calib.io.readers import files, limits

SMALL_BYTES = 16 << 20
"""An array up to this size is read at once."""
_BLOCK_BYTES = 32 << 20


class NpyHeader(NamedTuple):
    """What precedes an array's bytes."""

    shape: tuple[int, ...]
    fortran: bool
    dtype: np.dtype[Any]

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * self.dtype.itemsize


class Rows:
    """A C-order array in a file that it closes. Only the rows that are sliced are read, on any thread.

    `watch` is None for a private copy, which nothing else can change.
    """

    def __init__(
        self, file: IO[bytes], header: NpyHeader, where: str, watch: files.ChangeWatch | None, in_order: bool = False
    ) -> None:
        self.shape, self.dtype = header.shape, header.dtype
        self.in_order = in_order
        """Whether going back costs a pass over the file."""
        self._file, self._start, self._where, self._lock = file, file.tell(), where, threading.Lock()
        self._watch = watch
        self._row_bytes = header.nbytes // header.shape[0]
        weakref.finalize(self, file.close)

    def __getitem__(self, rows: slice) -> NDArray[Any]:
        start, stop, _ = rows.indices(self.shape[0])
        with files.reading(self._where, "a NumPy array"):
            try:
                with self._lock:
                    self._file.seek(self._start + start * self._row_bytes)
                    content = self._file.read((stop - start) * self._row_bytes)
            finally:
                if self._watch:
                    self._watch.check()
            return np.frombuffer(content, self.dtype).reshape(stop - start, *self.shape[1:])


def read_array(path: Path) -> NDArray[Any]:
    """The whole of one .npy file."""
    files.check(path)
    with files.reading(path, "a .npy file"), path.open("rb") as file:
        return _whole(file, _header(file, path.stat().st_size, str(path)), str(path))


def open_array(path: Path) -> NDArray[Any] | Rows:
    """One .npy file, to be sliced by rows."""
    watch = files.ChangeWatch(path)
    with files.reading(path, "a .npy file"):
        with path.open("rb") as file:
            header, start = _header(file, path.stat().st_size, str(path)), file.tell()
            if header.nbytes <= SMALL_BYTES or not header.shape:
                return _whole(file, header, str(path))
        return _rows(_open_at(path, start), header, str(path), watch)


class Archive:
    """An .npz file. An array is touched only when asked for, so that labels may be of any kind."""

    def __init__(self, path: Path) -> None:
        self._path, self._watch = path, files.ChangeWatch(path)
        with files.reading(path, "an .npz file"):
            self._zip = zipfile.ZipFile(path)
        members = self._zip.infolist()
        self.members = {each.filename.removesuffix(".npy"): each for each in members if each.filename.endswith(".npy")}
        limits.check(str(path), len(members), limits.ARRAYS, "arrays")

    def close(self) -> None:
        """Arrays that were opened stay readable."""
        self._zip.close()

    def read(self, name: str) -> NDArray[Any]:
        """The whole of one array."""
        member, where = self.members[name], f"{self._path}, array {name!r}"
        with files.reading(where, "a NumPy array"), self._zip.open(member) as file:
            return _whole(file, _header(file, member.file_size, where), where)

    def open(self, name: str, shuffled: bool) -> NDArray[Any] | Rows:
        """One array, to be sliced by rows."""
        member, where = self.members[name], f"{self._path}, array {name!r}"
        with files.reading(where, "a NumPy array"):
            file = self._zip.open(member)
            header = _header(file, member.file_size, where)
            if header.nbytes <= SMALL_BYTES or not header.shape:
                with file:
                    return _whole(file, header, where)
            if member.compress_type != zipfile.ZIP_STORED and not shuffled and not header.fortran:
                return Rows(file, header, where, self._watch, in_order=True)
            with file:
                if member.compress_type == zipfile.ZIP_STORED:
                    return _rows(_open_at(self._path, self._start(member) + file.tell()), header, where, self._watch)
                unpacked = _scratch()
                shutil.copyfileobj(file, unpacked)
            unpacked.seek(0)
            return _rows(unpacked, header, where, None)

    def _start(self, member: zipfile.ZipInfo) -> int:
        # A member's data follows its local header: 26 bytes, two lengths, then the name and the extra field.
        with _open_at(self._path, member.header_offset + 26) as file:
            return member.header_offset + 30 + int(sum(struct.unpack("<HH", file.read(4))))


def _open_at(path: Path, offset: int) -> IO[bytes]:
    file = path.open("rb")
    file.seek(offset)
    return file


def _scratch() -> IO[bytes]:
    return tempfile.TemporaryFile(prefix="calib-")


def _header(file: IO[bytes], size: int, where: str) -> NpyHeader:
    first = npy_format.read_magic(file) == (1, 0)
    header = NpyHeader(*(npy_format.read_array_header_1_0 if first else npy_format.read_array_header_2_0)(file))
    if header.dtype.hasobject:
        raise CalibError(
            f"{where} holds pickled Python objects, which are never loaded. "
            "Save plain arrays; if their shapes differ, as a folder with a file for each sample"
        )
    if min(header.shape, default=0) < 0:
        raise ValueError(f"its shape is {header.shape}")
    if size - file.tell() < header.nbytes:
        raise CalibError(
            f"{where} is cut off: its shape {header.shape} takes {header.nbytes:,} bytes, "
            f"and it has {size - file.tell():,}"
        )
    return header


def _whole(file: IO[bytes], header: NpyHeader, where: str) -> NDArray[Any]:
    limits.check(where, header.nbytes, limits.SAMPLE_BYTES, "bytes")
    flat = np.frombuffer(file.read(header.nbytes), header.dtype)
    return flat.reshape(header.shape, order="F" if header.fortran else "C")


def _rows(file: IO[bytes], header: NpyHeader, where: str, watch: files.ChangeWatch | None) -> Rows:
    if not header.fortran:
        return Rows(file, header, where, watch)
    # Each row is spread over the whole file, so they are gathered once, through a small window at a time.
    count, size, start = header.shape[0], header.dtype.itemsize, file.tell()
    limits.check(f"a row of {where}", header.nbytes // count, limits.SAMPLE_BYTES, "bytes")
    width, gathered = math.prod(header.shape[1:]), _scratch()
    rows, columns = max(1, _BLOCK_BYTES // (width * size)), max(1, _BLOCK_BYTES // (count * size))
    with file:
        for row in range(0, count, rows):
            block = np.empty((width, min(rows, count - row)), header.dtype)
            for column in range(0, width, columns):
                shape = min(columns, width - column), count
                window = np.memmap(file, header.dtype, "r", start + column * count * size, shape)
                block[column : column + columns] = window[:, row : row + rows]
            gathered.write(block.reshape(*header.shape[:0:-1], -1).T.tobytes())
    gathered.seek(0)
    if watch:
        watch.check()
    return Rows(gathered, header, where, None)
