"""A folder, searched recursively and read in natural order."""

import os
import re
import warnings
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import replace
from fnmatch import fnmatchcase
from functools import partial
from pathlib import Path

from calib.core.errors import CalibError
from calib.io.readers import files, labels, limits, samplefiles
from calib.io.readers.arrays import protos
from calib.io.readers.fitting import Fitter
from calib.io.readers.images import decoding
from calib.io.readers.options import ARRAYS, IMAGES, SOUND, TABLE
from calib.io.readers.sound import clips
from calib.io.readers.source import DataItem, DataKind, DataSource, SampleFile
from calib.io.readers.tables import numeric, opening
from calib.io.readers.text import encoding, passages

_IMAGE, _SOUND, _TEXT, _TABLE, _TEST, _OTHER = "images", "sound", "text", "tables", "ONNX test data", "other files"
_KINDS = {
    **dict.fromkeys(decoding.SUFFIXES, _IMAGE),
    **dict.fromkeys(clips.SUFFIXES, _SOUND),
    **dict.fromkeys(samplefiles.NUMPY, "NumPy files"),
    **dict.fromkeys(samplefiles.RAW, "raw files"),
    **dict.fromkeys(passages.SUFFIXES - {".json"}, _TEXT),
    **dict.fromkeys(opening.SUFFIXES, _TABLE),
}
_LABELS = (_TEXT, _TABLE)
"""Beside samples of another kind, these are taken for labels or notes."""
# A run that writes its dump among the data keeps its checkpoint there too.
_LITTER = re.compile(r"\..*|.*\.checkpoint|__macosx|__pycache__|@eadir|thumbs\.db|desktop\.ini", re.I)
_PAPERS = re.compile(
    r"(readme|licen[cs]e|notice)(\.txt)?|output_\d+\.pb"
    r"|.*\.(md|html|json|xml|ya?ml|py|log|onnx([._]data)?|h5|hdf5|li?st)",
    re.I,
)


def read(root: Path, fitter: Fitter) -> DataSource:
    """The one kind of sample that a folder holds. Labels and notes are passed over, and other files with a warning."""
    found = _search(root, fitter.options.pattern)
    kind = _choose(found, root, fitter)
    paths = [root / name for name in found[kind]]
    if left := [name for other, names in found.items() if other not in (kind, *_LABELS) for name in names]:
        others = f"{len(left):,} file(s) of another kind, such as {left[0]}"
        warnings.warn(f"{root} is read as {kind}, which leaves out {others}", stacklevel=2)
    if kind == _TEST:
        return _test_data(root, paths, fitter)
    if kind in _LABELS:
        names = list(map(files.printable, found[kind]))
        if encoding.is_wanted(fitter):
            return encoding.read_files(paths, names, fitter)
        fitter.options.only(TABLE | {"pattern"}, "tables of numbers")
        return numeric.read_files(paths, names, fitter)
    truth, folders = (None if fitter.options.labels else labels.from_folders(found[kind])) or ([None] * len(paths), ())
    source = samplefiles.read(list(map(SampleFile, paths, found[kind], truth)), fitter)
    return replace(source, class_folders=folders)


def possible_kinds(root: Path, pattern: str | None) -> set[DataKind]:
    """What a folder could be read as."""
    found = _search(root, pattern)
    kinds = {samplefiles.kind(Path(names[0])) for kind, names in found.items() if kind not in (*_LABELS, _OTHER)}
    if kinds or not found.keys() & set(_LABELS):
        return kinds or {"arrays"}
    return {"text", "table"} if _TABLE in found else {"text"}


def text_files(root: Path, pattern: str | None) -> list[Path]:
    """The files that would be read with a tokenizer."""
    found = _search(root, pattern)
    return [root / name for name in found.get(_TEXT) or found.get(_TABLE, [])]


def _search(root: Path, pattern: str | None) -> dict[str, list[str]]:
    """The relative names of the files that match, by their kind."""
    found = defaultdict(list)
    for count, name in enumerate(_walk(str(root), "", ()), 1):
        limits.check(str(root), count, limits.FILES, "files or more")
        base = name.rpartition("/")[2]
        matches = not pattern or any(fnmatchcase(each.lower(), pattern.lower()) for each in (name, base))
        if matches and (kind := _kind(base)):
            found[kind].append(name)
    return dict(found)


def _walk(folder: str, prefix: str, above: tuple[str, ...]) -> Iterator[str]:
    """Relative names. Links are followed, except back to a folder that holds them."""
    real = os.path.realpath(folder)
    if real in above:
        return
    limits.check(folder, len(above), limits.DEPTH, "folders above it")
    with files.reading(folder, "a folder"), os.scandir(folder) as entries:
        shown = [(e.name, e.is_dir()) for e in entries if not _LITTER.fullmatch(e.name)]
    for name, is_folder in sorted(shown, key=lambda entry: _natural(entry[0])):
        if is_folder:
            yield from _walk(os.path.join(folder, name), f"{prefix}{name}/", (*above, real))
        else:
            yield prefix + name


def _natural(name: str) -> tuple[list[str | int], str]:
    parts = re.split("([0-9]+)", name.casefold())
    return [int(part) if position % 2 else part for position, part in enumerate(parts)], name


def _kind(name: str) -> str | None:
    if _PAPERS.fullmatch(name):
        return None
    return _TEST if protos.INPUT.fullmatch(name) else _KINDS.get(files.suffix(Path(name)), _OTHER)


def _choose(found: dict[str, list[str]], root: Path, fitter: Fitter) -> str:
    given = fitter.options.given()
    if encoding.is_wanted(fitter) and (texts := [kind for kind in _LABELS if kind in found]):
        return texts[0]
    for kind, options in ((_SOUND, SOUND - IMAGES - ARRAYS), (_IMAGE, IMAGES - ARRAYS), (_SOUND, {"preprocessor"})):
        if kind in found and not options.isdisjoint(given):
            return kind
    # Sound is not read without its options, so beside arrays it is what they were made from.
    kinds = [kind for kind in found if kind not in (*_LABELS, _SOUND, _OTHER)]
    if len(kinds) > 1:
        held = " and ".join(f"{kind} ({len(found[kind]):,}, such as {found[kind][0]})" for kind in kinds)
        suffix = Path(max((found[kind] for kind in kinds), key=len)[0]).suffix
        raise CalibError(f"{root} holds {held}: choose one kind, as with --pattern '*{suffix}'")
    if kinds := kinds or [kind for kind in (_SOUND, _OTHER, _TABLE) if kind in found]:
        return kinds[0]
    matching = f" that match --pattern {given['pattern']!r}" if "pattern" in given else ""
    hint = ". For its text files, give --tokenizer" if _TEXT in found else ""
    raise CalibError(
        f"there are no samples in {root}: it has no images, sound, tables, .npy, .npz, .pb or raw files{matching}{hint}"
    )


def _test_data(root: Path, paths: list[Path], fitter: Fitter) -> DataSource:
    fitter.options.only((ARRAYS | {"pattern"}) - {"labels"}, _TEST)
    sets: dict[Path, list[Path]] = defaultdict(list)
    for path in paths:
        sets[path.parent].append(path)
    folders = list(sets)

    def item(position: int) -> DataItem:
        folder = folders[position]
        name = files.printable(folder.relative_to(root).as_posix() if folder != root else root.resolve().name)
        return DataItem(name, str(folder), partial(protos.load, sets[folder], fitter, str(folder)))

    return DataSource(item, len(folders), paths)
