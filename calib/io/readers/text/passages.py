"""Text: the lines of a file, a field of JSON Lines, or strings from Python."""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from functools import partial
from itertools import islice
from pathlib import Path
from typing import Any

import numpy as np

from calib.core.conform import listing
from calib.core.dataset import Feed
from calib.core.errors import CalibError
from calib.io.readers import files, limits
from calib.io.readers.fitting import Fitter
from calib.io.readers.options import TEXT
from calib.io.readers.source import DataItem, DataSource
from calib.io.readers.text import tokens

JSON_LINES = frozenset({".jsonl", ".ndjson", ".json"})
SUFFIXES = JSON_LINES | {".txt"}

Entry = tuple[str, str, Any]
"""A label, a place for errors, and a text or a record that holds one."""


def is_wanted(fitter: Fitter) -> bool:
    """Whether there is a tokenizer, or the model takes strings itself."""
    return fitter.options.tokenizer is not None or [spec.dtype.kind for spec in fitter.required] == ["O"]


def read(path: Path, fitter: Fitter) -> DataSource:
    """A sample for each line that has text."""
    return read_files([path], lambda _: "", fitter)


def read_files(paths: Sequence[Path], label: Callable[[Path], str], fitter: Fitter) -> DataSource:
    """The lines of several files, one after another."""
    if not is_wanted(fitter):
        raise CalibError(f"{paths[0]} is read as text, which needs the model's --tokenizer")

    def entries() -> Iterator[Entry]:
        for path in paths:
            yield from _entries(path, files.label(label(path)), fitter.options.field)

    # Counting is a pass without the tokenizer, which also finds a bad line before the run starts.
    count = sum(1 for _ in islice(_texts(entries(), fitter.options.field), fitter.options.limit))
    return _source(entries(), count, paths, fitter)


def read_strings(data: Iterable[Any], fitter: Fitter) -> DataSource:
    """Strings, pairs of them or records."""
    if isinstance(data, Mapping) or hasattr(data, "columns"):
        raise CalibError(f"with a tokenizer the data is a list of texts, not a {type(data).__name__}: pass one column")
    return _source(((f"item {at}", f"sample {at}", each) for at, each in enumerate(data)), None, [], fitter)


def _source(entries: Iterator[Entry], count: int | None, paths: Sequence[Path], fitter: Fitter) -> DataSource:
    options = fitter.options
    options.only(TEXT | {"pattern"} if options.tokenizer else {"field", "pattern"}, "text")
    encoder = tokens.Encoder(options.tokenizer, fitter) if options.tokenizer else None

    def as_strings(texts: tuple[str, ...], where: str) -> Feed:
        return fitter.fit_item(np.array(texts, object), where)

    load = encoder.load if encoder else as_strings
    items = (
        DataItem(label, where, partial(load, texts, where)) for label, where, texts in _texts(entries, options.field)
    )
    return (
        DataSource(items, count, [*paths, *encoder.files], encoder.fill) if encoder else DataSource(items, count, paths)
    )


def _entries(path: Path, name: str, field: str | None) -> Iterator[Entry]:
    records = path.suffix.lower() in JSON_LINES
    if field and not records:
        raise CalibError(f"--field applies to .jsonl files, and {path} is read as plain lines")
    files.check(path)
    with files.reading(path, "UTF-8 text"), path.open(encoding="utf-8-sig") as file:
        is_list = records and file.read(1024).lstrip().startswith("[")
    if is_list:
        for number, record in enumerate(files.parse_json(files.content(path, limits.JSON_BYTES), path)):
            yield f"{name} record {number}".lstrip(), f"{path}, record {number}", record
        return
    for number, line in files.lines(path):
        where = f"{path}, line {number}"
        value = files.parse_json(line, where, "one whole JSON record") if records else line
        yield f"{name} line {number}".lstrip(), where, value


def _texts(entries: Iterator[Entry], field: str | None) -> Iterator[Entry]:
    """The entries that are not blank, each with a tuple of one text or two."""
    for label, where, record in entries:
        if isinstance(record, dict):
            field = field or _only_field(record, where)
            texts = [_field(record, name.strip(), where) for name in ([field] if field in record else field.split(","))]
        else:
            texts = list(record) if isinstance(record, tuple) else [record]
        if not 1 <= len(texts) <= 2:
            raise CalibError(f"{where} gives {len(texts)} texts, but a sample is one text or a pair")
        for text in texts:
            if not isinstance(text, str):
                subject = f"{where}: the field {field!r}" if isinstance(record, dict) else where
                raise CalibError(f"{subject} is {'null' if text is None else f'a {type(text).__name__}'}, not text")
        if any(map(str.strip, texts)):
            yield label, where, tuple(texts)


def _only_field(record: dict[str, Any], where: str) -> str:
    # Beside nested or missing text, the only string is likely an id.
    names = [name for name, value in record.items() if not isinstance(value, int | float)]
    if "text" not in record and len(names) != 1:
        raise CalibError(f"{where} has the fields {listing(list(record))}: name the one with the text with --field")
    return "text" if "text" in record else names[0]


def _field(record: Any, name: str, where: str) -> Any:
    """Dots lead into objects and lists, unless the field's own name has them."""
    for key in [name] if name in record else name.split("."):
        if isinstance(record, list) and key.isdecimal() and int(key) < len(record):
            record = record[int(key)]
        elif isinstance(record, dict) and key in record:
            record = record[key]
        else:
            held = f"; it has {listing(list(record))}" if isinstance(record, dict) else ""
            raise CalibError(f"{where} has no field {name!r}{held}. Name the one with the text with --field")
    return record
