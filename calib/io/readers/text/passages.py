"""Find the texts in lines, JSON records, tables and Python's iterables."""

from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any, NamedTuple

from calib.core.conform import listing
from calib.core.errors import CalibError
from calib.core.labels import Label
from calib.io.readers import files, labels
from calib.io.readers.options import DataOptions
from calib.io.readers.tables import opening
from calib.io.readers.tables.table import DataTable
from calib.io.readers.text import chat

PLAIN = files.or_gzipped(".txt")
JSON_LINES = files.or_gzipped(".jsonl", ".ndjson", ".json")
SUFFIXES = PLAIN | JSON_LINES
_USUAL_FIELDS = ("text", "messages", "conversations", "conversation")

Content = tuple[str, ...] | chat.Conversation
"""One text, a pair of texts, or a chat."""


class Passage(NamedTuple):
    """What one sample is made from."""

    name: str
    where: str
    content: Content
    labels: tuple[Label] | None = None


def in_file(path: Path, name: str, options: DataOptions) -> Iterator[Passage]:
    """The passages of a file, without those that are blank. `name` starts each one's name."""
    files.check(path)
    suffix = files.suffix(path)
    if suffix in opening.SUFFIXES:
        found = _in_table(opening.open_table(path, options), options)
    elif suffix in JSON_LINES:
        found = _in_records(((place, f"{path}, {place}", record) for place, record in _json_records(path)), options)
    else:
        refuse_fields(path, options)
        found = (Passage(f"line {at}", f"{path}, line {at}", (line,)) for at, line in files.lines(path))
    return (passage._replace(name=f"{name} {passage.name}".lstrip()) for passage in found)


def in_python(data: Iterable[Any], options: DataOptions) -> Iterator[Passage]:
    """The passages of strings, pairs of them, chats or records."""
    if isinstance(data, Mapping) or hasattr(data, "columns"):
        raise CalibError(f"with a tokenizer the data is a list of texts, not a {type(data).__name__}: pass one column")
    return _in_records(((f"item {at}", f"sample {at}", each) for at, each in enumerate(data)), options)


def is_text(item: Any) -> bool:
    """Whether an item from Python holds text, and no array."""
    parts = list(item.values()) if isinstance(item, dict) else item if isinstance(item, tuple) else [item]
    has_text = any(isinstance(part, str) or chat.is_conversation(part) for part in parts)
    return has_text and not any(hasattr(part, "shape") for part in parts)


def refuse_fields(path: Path, options: DataOptions) -> None:
    """Refuse the options that name a field, for a file of plain text."""
    if options.field or options.labels:
        flag = "--field" if options.field else "--labels"
        raise CalibError(f"{flag} applies to .jsonl files and tables, and {path} is read as plain text")


def _json_records(path: Path) -> Iterator[tuple[str, Any]]:
    """A record on each line, or all in one list."""
    with files.open_text(path) as file:
        is_list = file.read(1024).lstrip().startswith("[")
    if is_list and not _starts_with_chat(path):
        yield from ((f"record {at}", record) for at, record in enumerate(files.whole_json(path)))
        return
    for number, line in files.lines(path):
        yield f"line {number}", files.parse_json(line, f"{path}, line {number}", "one whole JSON record")


def _starts_with_chat(path: Path) -> bool:
    """Whether the first line is a list of messages, which is one record and not the list of them all."""
    try:
        return chat.is_conversation(files.parse_json(next(files.lines(path))[1], path))
    except CalibError:
        return False


def _in_records(records: Iterator[tuple[str, str, Any]], options: DataOptions) -> Iterator[Passage]:
    field = options.field
    for name, where, record in records:
        label = None
        if isinstance(record, dict):
            if options.labels:
                label = _field(record, options.labels, where, "--labels")
                record = {key: value for key, value in record.items() if key != options.labels}
            field = field or _only_field(record, where)
            keys = [field] if field in record else field.split(",")
            parts, subject = [_field(record, key.strip(), where) for key in keys], f"{where}: the field {field!r}"
        else:
            if options.labels:
                record, label = labels.split_item(record, options, where)
            parts, subject = list(record) if isinstance(record, tuple) else [record], where
        if content := _content(parts, where, subject):
            yield Passage(name, where, content, (labels.as_label(label, where),) if options.labels else None)


def _in_table(table: DataTable, options: DataOptions) -> Iterator[Passage]:
    label = table.label_column(options.labels)
    columns = table.fields(options.field, label) if options.field else [_only_column(table, label)]
    title = ",".join(table.names[column] for column in columns)
    for place, cells in table.rows(columns + label):
        where = f"{table.path}, {place}"
        # An empty cell is null in Parquet.
        parts = ["" if cell is None else cell for cell in cells[: len(columns)]]
        if content := _content(parts, where, f"{where}: the column {title!r}"):
            yield Passage(place, where, content, table.label(cells[-1], label[0], where) if label else None)


def _content(parts: list[Any], where: str, subject: str) -> Content | None:
    """None if it is blank."""
    if len(parts) == 1 and chat.is_conversation(parts[0]):
        return chat.conversation(parts[0])
    if not 1 <= len(parts) <= 2:
        raise CalibError(f"{where} gives {len(parts)} texts, but a sample is one text or a pair")
    for part in parts:
        if not isinstance(part, str):
            raise CalibError(f"{subject} is {'null' if part is None else f'a {type(part).__name__}'}, not text")
    return tuple(parts) if any(map(str.strip, parts)) else None


def _only_field(record: dict[str, Any], where: str) -> str:
    # Beside nested or missing text, the only string is likely an id.
    names = [name for name, value in record.items() if not isinstance(value, int | float)]
    usual = [name for name in _USUAL_FIELDS if name in record]
    if not usual and len(names) != 1:
        raise CalibError(f"{where} has the fields {listing(list(record))}: name the one with the text with --field")
    return (usual or names)[0]


def _only_column(table: DataTable, label: list[int]) -> int:
    usual = [column for name in _USUAL_FIELDS for column in table.named(name) if column not in label]
    words = [at for at, name in enumerate(table.names) if name and at not in table.numeric and at not in label]
    if not usual and len(words) != 1:
        raise CalibError(f"{table.path} has {table.listing()}: name the one with the text with --field")
    return (usual or words)[0]


def _field(record: Any, name: str, where: str, flag: str = "--field") -> Any:
    """Dots lead into objects and lists, unless the field's own name has them."""
    for key in [name] if name in record else name.split("."):
        if isinstance(record, list) and key.isdecimal() and int(key) < len(record):
            record = record[int(key)]
        elif isinstance(record, dict) and key in record:
            record = record[key]
        else:
            held = f"; it has {listing(list(record))}" if isinstance(record, dict) else ""
            raise CalibError(f"{where} has no field {name!r}{held}. Name the right one with {flag}")
    return record
