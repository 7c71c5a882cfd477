"""Open the user's files, with errors that name them."""

import json
import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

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


def lines(path: Path) -> Iterator[tuple[int, str]]:
    """The lines that are not blank, stripped, each with its number."""
    with reading(path, "UTF-8 text"), path.open(encoding="utf-8-sig") as file:
        for number, line in enumerate(iter(lambda: file.readline(limits.LINE_CHARACTERS + 1), ""), 1):
            if len(line) > limits.LINE_CHARACTERS:
                raise CalibError(f"{path}, line {number} is past the limit of {limits.LINE_CHARACTERS:,} characters")
            if "\0" in line:
                raise CalibError(f"{path}, line {number} holds a NUL character: save the file as UTF-8 text")
            if text := line.strip():
                yield number, text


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


def label(name: str) -> str:
    """A file's name as valid Unicode."""
    return os.fsencode(name).decode(errors="replace")
