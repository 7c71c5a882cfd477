"""Make samples of text: one from each passage, or from each window of tokens."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import replace
from functools import partial
from itertools import islice
from pathlib import Path
from typing import Any

import numpy as np

from calib.core.dataset import Feed
from calib.core.errors import CalibError
from calib.io.readers import files
from calib.io.readers.fitting import Fitter
from calib.io.readers.options import TEXT
from calib.io.readers.source import DataItem, DataSource
from calib.io.readers.text import passages, windows
from calib.io.readers.text.passages import Content, Passage
from calib.io.readers.text.tokens import TextEncoder


def is_wanted(fitter: Fitter) -> bool:
    """Whether there is a tokenizer, or the model takes strings itself."""
    return fitter.options.tokenizer is not None or [spec.dtype.kind for spec in fitter.required] == ["O"]


def read(path: Path, fitter: Fitter) -> DataSource:
    """The samples of one file."""
    return read_files([path], [""], fitter)


def read_files(paths: Sequence[Path], names: Sequence[str], fitter: Fitter) -> DataSource:
    """The samples of several files, one after another."""
    if not is_wanted(fitter):
        raise CalibError(f"{paths[0]} is read as text, which needs the model's --tokenizer")
    options, encoder = fitter.options, _encoder(fitter)

    def items() -> Iterator[DataItem]:
        for path, name in zip(paths, names, strict=True):
            if not (encoder and options.window):
                yield from _items(passages.in_file(path, name, options), encoder, fitter)
            elif files.suffix(path) in passages.PLAIN:
                passages.refuse_fields(path, options)
                yield from _windows(files.raw_lines(path, windows.BLOCK_CHARACTERS), name, str(path), encoder)
            else:
                yield from _windows(_joined(passages.in_file(path, name, options)), name, str(path), encoder)

    # Counting is a pass that loads no sample, and also finds a bad line before the run starts.
    count = sum(1 for _ in islice(items(), options.limit))
    return _source(DataSource(items(), count, paths), encoder)


def read_strings(data: Iterable[Any], fitter: Fitter) -> DataSource:
    """Strings, pairs of them, chats or records."""
    found, encoder = passages.in_python(data, fitter.options), _encoder(fitter)
    if encoder and fitter.options.window:
        return _source(DataSource(_windows(_joined(found), "", "the text", encoder), None), encoder)
    return _source(DataSource(_items(found, encoder, fitter), None), encoder)


def _encoder(fitter: Fitter) -> TextEncoder | None:
    options = fitter.options
    options.only(TEXT | {"pattern"} if options.tokenizer else {"field", "labels", "pattern"}, "text")
    if options.window and options.labels:
        raise CalibError("--labels does not apply with --window, which cuts across the records")
    return TextEncoder(options.tokenizer, fitter) if options.tokenizer else None


def _source(source: DataSource, encoder: TextEncoder | None) -> DataSource:
    if not encoder:
        return replace(source, kind="text")
    paths = [*source.files, *encoder.files]
    return replace(source, files=paths, fill=encoder.fill, kind="text", resolved=encoder.resolved)


def _items(found: Iterator[Passage], encoder: TextEncoder | None, fitter: Fitter) -> Iterator[DataItem]:
    def as_strings(content: Content, where: str) -> Feed:
        if isinstance(content, list):
            raise CalibError(f"{where} is a chat, which needs the model's --tokenizer")
        return fitter.fit_item(np.array(content, object), where)

    load: Callable[[Content, str], Feed] = encoder.load if encoder else as_strings
    return (DataItem(each.name, each.where, partial(load, each.content, each.where), each.labels) for each in found)


def _joined(found: Iterator[Passage]) -> Iterator[str]:
    """Records as running text, with an empty line between two."""
    for number, passage in enumerate(found):
        if isinstance(passage.content, list):
            raise CalibError(f"{passage.where} is a chat, which is run whole: leave out --window")
        yield "\n\n" * (number > 0) + "\n\n".join(passage.content)


def _windows(pieces: Iterable[str], name: str, where: str, encoder: TextEncoder) -> Iterator[DataItem]:
    for number, ids in enumerate(encoder.windows(pieces, where)):
        place = f"{where}, window {number}"
        yield DataItem(f"{name} window {number}".lstrip(), place, partial(encoder.feed, ids, [], place))
