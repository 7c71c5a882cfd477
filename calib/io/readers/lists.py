"""A list of files with a sample on each line, as ONE and Qualcomm's tools take."""

import os
import re
import warnings
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

from calib.core.conform import listing
from calib.core.dataset import Feed, InputSpec
from calib.core.errors import CalibError
from calib.core.labels import Label
from calib.io.readers import files, labels, limits, samplefiles
from calib.io.readers.fitting import Fitter
from calib.io.readers.options import ARRAYS
from calib.io.readers.source import DataItem, DataSource, SampleFile

_MOST_WORDS = 32
"""In one path that is not quoted."""

Entry = tuple[str | None, Path]
"""A file, and the input that it is for if the line says."""


class ListLine(NamedTuple):
    """One sample of a list."""

    number: int
    entries: list[Entry]
    label: Label | None


def read(path: Path, fitter: Fitter) -> DataSource:
    """Every file is found now, so that a missing one does not end a long run."""
    lines: list[ListLine] = []
    for line in _lines(path):
        lines.append(line)
        limits.check(str(path), len(lines), limits.FILES, "lines or more")
    bare = [line.number for line in lines if line.label is None]
    if 0 < len(bare) < len(lines):
        warnings.warn(f"{path}, line {bare[0]} has no label, so the labels of other lines are not used", stacklevel=2)
    firsts = [
        SampleFile(line.entries[0][1], _name(line.entries[0][1], path.parent), None if bare else line.label)
        for line in lines
    ]
    listed = [file for line in lines for _, file in line.entries]
    if len(listed) == len(lines) and set(map(samplefiles.kind, listed)) in ({"images"}, {"sound"}):
        source = samplefiles.read(firsts, fitter)
        return replace(source, files=[path, *source.files])
    fitter.options.only(ARRAYS, "a list of files of arrays")

    def item(position: int) -> DataItem:
        line, first = lines[position], firsts[position]
        where = f"{path}, line {line.number}"
        if len(line.entries) == 1 and line.entries[0][0] is None:
            return samplefiles.array_item(first, fitter)._replace(where=where)
        if fitter.options.labels:
            raise CalibError(f"--labels does not apply to {where}: put the label at the end of the line")
        return first.item(lambda _: _load(line.entries, fitter, where))._replace(where=where)

    return DataSource(item, len(lines), [path, *listed])


def first_file(path: Path) -> Path | None:
    """The first file that a list names, or None if it is text and no list."""
    try:
        return next((line.entries[0][1] for line in _lines(path)), None)
    except CalibError:
        return None


def _name(file: Path, folder: Path) -> str:
    """A file's path below the list's folder, which tells cats/1.jpg from dogs/1.jpg. No other path is given away."""
    below = file.is_absolute() == folder.is_absolute() and file.is_relative_to(folder) and ".." not in file.parts
    return file.relative_to(folder).as_posix() if below else file.name


def _lines(path: Path) -> Iterator[ListLine]:
    for number, line in files.lines(path):
        # Qualcomm's lists name the outputs to keep on such lines.
        if line[0] not in "#%" or _find(line, path.parent):
            entries, label = _entries(line, path, number)
            yield ListLine(number, entries, labels.as_label(label, f"{path}, line {number}") if label else None)


def _entries(line: str, path: Path, number: int) -> tuple[list[Entry], str]:
    """A line's files, and the label after them.

    Spaces both part paths and occur in them, so each path is the fewest words that name a file.
    """
    if whole := _find(line, path.parent):
        return [(None, whole)], ""
    entries: list[Entry] = []
    start, name, words = None, None, 0
    for word in re.finditer(r"(?:(\S+?)\s*:=\s*)?(\"[^\"]*\"|'[^']*'(?!\S)|\S+)", line):
        if start is None:
            start, name, words = word.start(2), word[1], 0
        elif word[1] or (words := words + 1) >= _MOST_WORDS:
            break
        if file := _find(line[start : word.end()], path.parent):
            entries.append((name, file))
            limits.check(f"{path}, line {number},", len(entries), limits.ARRAYS, "files or more")
            start = None
    if start is None:
        return entries, ""
    # After arrays, a word may be a missing file. A picture or a sound is the only file of its sample.
    rest, is_alone = line[start:], len(entries) == 1 and samplefiles.kind(entries[0][1]) != "arrays"
    if (entries and re.fullmatch(r"-?\d+(\.\d+)?", rest)) or (is_alone and samplefiles.kind(Path(rest)) == "arrays"):
        return entries, rest.strip('"')
    hint = "" if entries else ". If this is text and not a list of files, give --tokenizer"
    raise CalibError(
        f"{path}, line {number}: there is no file {line[start : start + 200]!r} beside the list "
        f"or in the working folder{hint}"
    )


def _find(text: str, folder: Path) -> Path | None:
    name = text[1:-1] if text[0] == text[-1] and text[0] in "\"'" else text
    places = (os.path.join(base, each) for base in (folder, "") for each in (name, name.replace("\\", "/")))
    return next((Path(place) for place in places if os.path.isfile(place)), None)


def _load(entries: list[Entry], fitter: Fitter, where: str) -> Feed:
    named = {name: file for name, file in entries if name}
    chosen: list[tuple[InputSpec, Path]]
    if not named:
        chosen = list(zip(fitter.by_position(len(entries), where), (file for _, file in entries), strict=True))
    elif len(named) == len(entries):
        keys = fitter.match(list(named), where)
        chosen = [(spec, named[keys[spec.name]]) for spec in fitter.specs if spec.name in keys]
    else:
        raise CalibError(f"{where} names {listing(list(named))} for {len(entries)} files: give each its own NAME:=")
    return fitter.fit({spec.name: samplefiles.value(file, spec, fitter) for spec, file in chosen}, where)
