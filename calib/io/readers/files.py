"""Open the user's files, with errors that name them."""

import gzip
import json
import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import IO, Any

from calib.core.errors import CalibError
from calib.io.readers import limits

LFS_POINTER = b"version https://git-lfs"


def check(path: Path) -> None:
    """Refuse what is not a file with data in it."""
    with reading(path, "a file"):
        if not path.is_file():
            kind = "a folder, not a file" if path.is_dir() else "not a regular file"
            raise CalibError(f"{path} is {kind}" if path.exists() else f"there is no file {path}")
        with path.open("rb") as file:
            start = file.read(len(LFS_POINTER))
    if start == LFS_POINTER:
        raise CalibError(f"{path} is a Git LFS pointer, not the data itself: run `git lfs pull`")
    if not start:
        raise CalibError(f"{path} is empty")


@contextmanager
def reading(where: Path | str, kind: str) -> Iterator[None]:
    """Report a library's failure to read `kind` of file. Parsers raise errors of every class on damaged input."""
    try:
        yield
    except CalibError:
        raise
    except Exception as error:
        if isinstance(error, OSError) and error.errno:
            raise CalibError(f"cannot read {where}: {os.strerror(error.errno)}") from error
        raise CalibError(f"{where} is cut off or damaged, or is not {kind}: {error}") from error


class ChangeWatch:
    """Notices a file that is rewritten while it is open, which would mix old data with new."""

    def __init__(self, path: Path) -> None:
        with reading(path, "a file"):
            self._path, self._before = path.absolute(), path.stat()

    def check(self) -> None:
        """Call it after a read. A file that was deleted, or replaced by a new one, still reads as it did."""
        try:
            now, before = self._path.stat(), self._before
        except OSError:
            return
        if os.path.samestat(now, before) and (now.st_size, now.st_mtime_ns) != (before.st_size, before.st_mtime_ns):
            raise CalibError(f"{self._path} was changed while it was being read: run again once it is written")


def suffix(path: Path) -> str:
    """The ending that tells a file's kind, in lower case, such as ".npy" or ".jsonl.gz"."""
    return "".join(path.suffixes[-2:]).lower() if path.suffix.lower() == ".gz" else path.suffix.lower()


def or_gzipped(*suffixes: str) -> frozenset[str]:
    """Some endings, each also with ".gz"."""
    return frozenset(each + packed for each in suffixes for packed in ("", ".gz"))


@contextmanager
def open_text(path: Path) -> Iterator[IO[str]]:
    """A UTF-8 file, which may be gzipped. A BOM is dropped, and every kind of line end reads as a newline."""
    with reading(path, "UTF-8 text"):
        packed = path.suffix.lower() == ".gz"
        with gzip.open(path, "rt", encoding="utf-8-sig") if packed else path.open(encoding="utf-8-sig") as file:
            yield file


def raw_lines(path: Path, piece: int | None = None) -> Iterator[str]:
    """Every line as it is. With `piece`, a longer line comes in pieces of that many characters, and has no limit."""
    watch, number = ChangeWatch(path), 1
    with open_text(path) as file:
        while True:
            line = file.readline(piece or limits.LINE_CHARACTERS + 1)
            watch.check()
            if not line:
                return
            if len(line) > limits.LINE_CHARACTERS:
                raise CalibError(f"{path}, line {number} is past the limit of {limits.LINE_CHARACTERS:,} characters")
            if "\0" in line:
                raise CalibError(f"{path}, line {number} holds a NUL character: save the file as UTF-8 text")
            yield line
            number += line.endswith("\n")


def lines(path: Path) -> Iterator[tuple[int, str]]:
    """The lines that are not blank, stripped, each with its number."""
    return ((number, text) for number, line in enumerate(raw_lines(path), 1) if (text := line.strip()))


def whole_json(path: Path) -> Any:
    """The one JSON value in a text file."""
    check(path)
    with open_text(path) as file:
        text = file.read(limits.JSON_BYTES + 1)
    limits.check(str(path), len(text), limits.JSON_BYTES, "bytes or more")
    return parse_json(text, path)


def parse_json(text: str | bytes, where: Path | str, kind: str = "JSON") -> Any:
    """One JSON value."""
    with reading(where, kind):
        try:
            return json.loads(text)
        except RecursionError as error:
            raise CalibError(f"{where} is nested past the limit of Python's JSON parser") from error


def config(path: Path) -> dict[str, Any]:
    """A JSON object."""
    settings = parse_json(content(path, limits.JSON_BYTES), path)
    if not isinstance(settings, dict):
        raise CalibError(f"{path} holds a JSON {type(settings).__name__}, not an object of settings")
    return settings


def content(path: Path, limit: int = limits.SAMPLE_BYTES) -> bytes:
    """All of a file."""
    check(path)
    with reading(path, "a file"):
        limits.check(str(path), path.stat().st_size, limit, "bytes")
        return path.read_bytes()


def printable(name: str) -> str:
    """A file's name as valid Unicode."""
    return os.fsencode(name).decode(errors="replace")
