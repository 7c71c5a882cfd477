"""The kinds of output, and how to tell from a file's content that it is an earlier one of them."""

import mmap
import re
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import NamedTuple

from calib.io import dumpfile, hdf5

HEAD_BYTES = 64 << 10
"""How much of a text file is looked at."""

RANDOM_METADATA = "calib.random"
# Field numbers of onnx.proto. The onnx package would have to parse a whole model, weights included.
_PRODUCER_NAME, _METADATA_PROPS, _KEY = 2, 14, 1


class OutputKind(NamedTuple):
    """What a command writes."""

    name: str
    """For messages, with its article: "a dump"."""
    recognizes: Callable[[Path], bool]
    """Whether an existing, non-empty path is of this kind. An error in reading it counts as False."""
    text: bool = False
    """Text can also go to standard output or a pipe."""
    folder: bool = False


def starting_with(start: bytes) -> Callable[[Path], bool]:
    """A test of whether a file's start matches the regular expression `start`."""

    def recognizes(path: Path) -> bool:
        with path.open("rb") as file:
            return re.match(start, file.read(HEAD_BYTES), re.DOTALL) is not None

    return recognizes


def uses_weights(model: Path, name: str) -> bool:
    """Whether an ONNX file keeps weights in the file called `name`."""
    if not model.is_file() or not model.stat().st_size:
        return False
    # An entry of a tensor's external_data is the key, then the value's tag, its length and the value.
    entry = rb"\x08location\x12[\x80-\xff]?[\x00-\x7f]" + re.escape(name.encode(errors="surrogateescape"))
    with _mapped(model) as content:
        return re.search(entry, content) is not None


def _is_dump(path: Path) -> bool:
    with hdf5.open_to_read(path) as file:
        return dumpfile.is_dump(file)


def _is_quantized(path: Path) -> bool:
    with _mapped(path) as content:
        for number, start, stop in _fields(content, 0, len(content)):
            if number == _PRODUCER_NAME and stop - start == len(b"calib") and content[start:stop] == b"calib":
                return True
        # "calib.version" is ours, and another tool's "calib_method" is not.
        return any(key.startswith(b"calib.") for key in _metadata_keys(content))


def is_smoke_test(model: Path) -> bool:
    """Whether a model that calib wrote was calibrated on random data."""
    with _mapped(model) as content:
        return RANDOM_METADATA.encode() in _metadata_keys(content)


def _metadata_keys(content: mmap.mmap) -> Iterator[bytes]:
    for number, start, stop in _fields(content, 0, len(content)):
        if number == _METADATA_PROPS:
            yield from (content[at:end] for field, at, end in _fields(content, start, stop) if field == _KEY)


def _holds_only_quantized(folder: Path) -> bool:
    # A hidden folder may hold the half-written model of a run that was killed.
    models = (model for model in folder.rglob("*.onnx") if not model.relative_to(folder).parts[0].startswith("."))
    return set(map(_is_quantized, models)) == {True}


@contextmanager
def _mapped(path: Path) -> Iterator[mmap.mmap]:
    with path.open("rb") as file, mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as content:
        yield content


def _fields(content: mmap.mmap, position: int, stop: int) -> Iterator[tuple[int, int, int]]:
    """The number, start and end of each string or nested message in a protobuf message, without reading them."""

    def varint() -> int:
        nonlocal position
        value = 0
        for count, byte in enumerate(content[position : min(position + 10, stop)]):
            value |= (byte & 127) << 7 * count
            if byte < 128:
                position += count + 1
                return value
        raise ValueError("a number is malformed")

    while position < stop:
        number, wire_type = divmod(varint(), 8)
        if not number or wire_type not in (0, 2):  # A model's own fields are all integers, strings or messages.
            raise ValueError("not an ONNX model")
        value = varint()
        if wire_type == 2:
            yield number, position, min(position + value, stop)
            position += value


DUMP = OutputKind("a dump", _is_dump)
QUANTIZED_MODEL = OutputKind("a model that calib quantized", _is_quantized)
QUANTIZED_FOLDER = OutputKind("a folder of models that calib quantized", _holds_only_quantized, folder=True)
# Reports of version 0.1 do not name their generator, and are known by their title.
_PAGE = rb'(?i)\s*<!doctype html>.*(<meta name="generator" content="calib[" ]|: calibration report</title>\n<style>)'
REPORT = OutputKind("a report of calib", starting_with(_PAGE), text=True)
