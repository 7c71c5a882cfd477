"""A list of files with a sample on each line, as ONE and Qualcomm's tools take."""

import os
import re
from dataclasses import replace
from functools import partial
from pathlib import Path

from calib.core.conform import listing
from calib.core.dataset import Feed, InputSpec
from calib.core.errors import CalibError
from calib.io.readers import files, limits, samplefiles
from calib.io.readers.fitting import Fitter
from calib.io.readers.options import ARRAYS
from calib.io.readers.source import DataItem, DataSource

_MOST_WORDS = 32
"""In one path that is not quoted."""

Entry = tuple[str | None, Path]
"""A file, and the input that it is for if the line says."""


def read(path: Path, fitter: Fitter) -> DataSource:
    """Every file is found now, so that a missing one does not end a long run."""
    lines: list[tuple[int, list[Entry]]] = []
    for number, line in files.lines(path):
        # Qualcomm's lists name the outputs to keep on such lines.
        if line[0] not in "#%" or _find(line, path.parent):
            lines.append((number, _entries(line, path, number)))
            limits.check(str(path), len(lines), limits.FILES, "lines or more")
    listed = [file for _, entries in lines for _, file in entries]
    if len(listed) == len(lines) and all(map(samplefiles.is_image, listed)):
        source = samplefiles.read(listed, lambda file: file.name, fitter)
        return replace(source, files=[path, *source.files])
    fitter.options.only(ARRAYS, "a list of files of arrays")

    def item(position: int) -> DataItem:
        number, entries = lines[position]
        where = f"{path}, line {number}"
        return DataItem(files.label(entries[0][1].name), where, partial(_load, entries, fitter, where))

    return DataSource(item, len(lines), [path, *listed])


def _entries(line: str, path: Path, number: int) -> list[Entry]:
    """Spaces both part paths and occur in them, so each path is the fewest words that name a file."""
    if whole := _find(line, path.parent):
        return [(None, whole)]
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
    # A number after the files is a class label.
    if start is None or (entries and re.fullmatch(r"-?\d+", line[start:])):
        return entries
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
    if len(entries) == 1 and not named:
        return samplefiles.sample(entries[0][1], fitter)
    chosen: list[tuple[InputSpec, Path]]
    if not named:
        chosen = list(zip(fitter.by_position(len(entries), where), (file for _, file in entries), strict=True))
    elif len(named) == len(entries):
        keys = fitter.match(list(named), where)
        chosen = [(spec, named[keys[spec.name]]) for spec in fitter.specs if spec.name in keys]
    else:
        raise CalibError(f"{where} names {listing(list(named))} for {len(entries)} files: give each its own NAME:=")
    return fitter.fit({spec.name: samplefiles.value(file, spec, fitter) for spec, file in chosen}, where)
