"""Hold arrays on disk until they are needed, such as a large model's rounded weights."""

import threading
import weakref
from functools import cached_property, partial
from tempfile import TemporaryFile
from typing import IO

import numpy as np

from calib.core.encoding import Array
from calib.core.errors import CalibError
from calib.quant.graph.constant import Constant

IN_MEMORY = 256 << 20
"""In bytes. What comes after so many goes to a temporary file."""


class ArrayStore:
    """Its file lasts as long as any constant that it gave. Safe across threads."""

    def __init__(self, in_memory: int | None = None) -> None:
        self._room = IN_MEMORY if in_memory is None else in_memory
        self._lock = threading.Lock()

    def keep(self, array: Array) -> Constant:
        """A constant with these values."""
        with self._lock:
            self._room -= array.nbytes
            if self._room >= 0 or array.dtype.kind not in "biuf":
                return Constant.of(array)
            try:
                offset = self._file.seek(0, 2)
                np.save(self._file, array)
            except OSError as error:
                raise CalibError(f"cannot write a temporary file: {error}; set TMPDIR") from error
        return Constant(array.shape, array.dtype, partial(self._read, offset))

    @cached_property
    def _file(self) -> IO[bytes]:
        file = TemporaryFile(prefix="calib-")  # noqa: SIM115
        weakref.finalize(self, file.close)
        return file

    def _read(self, offset: int) -> Array:
        with self._lock:
            self._file.seek(offset)
            return np.asarray(np.load(self._file))
