"""A folder, searched recursively and read in natural order."""

import os
import re
import warnings
from collections import defaultdict
from collections.abc import Iterator
from fnmatch import fnmatchcase
from functools import partial
from pathlib import Path

from calib.core.errors import CalibError
from calib.io.readers import files, limits, samplefiles
from calib.io.readers.arrays import protos
from calib.io.readers.fitting import Fitter
from calib.io.readers.images import decoding
from calib.io.readers.options import ARRAYS, IMAGES
from calib.io.readers.source import DataItem, DataSource
from calib.io.readers.text import passages

_IMAGE, _TEST, _TEXT, _OTHER = "images", "ONNX test data", "text", "other files"
_KINDS = {
    **dict.fromkeys(decoding.SUFFIXES, _IMAGE),
    **dict.fromkeys(samplefiles.NUMPY, "NumPy files"),
    **dict.fromkeys(samplefiles.RAW, "raw files"),
    **dict.fromkeys(passages.SUFFIXES - {".json"}, _TEXT),
}
# A run that writes its dump among the data keeps its checkpoint there too.
_LITTER = re.compile(r"\..*|.*\.checkpoint|__macosx|__pycache__|@eadir|thumbs\.db|desktop\.ini", re.I)
_PAPERS = re.compile(
    r"(readme|licen[cs]e|notice)(\.txt)?|output_\d+\.pb"
    r"|.*\.(md|html|json|csv|xml|ya?ml|py|log|onnx([._]data)?|h5|hdf5|li?st)",
    re.I,
)


def read(root: Path, fitter: Fitter) -> DataSource:
    """The one kind of sample that a folder holds. Labels and notes are passed over, and other files with a warning."""
    pattern, found = fitter.options.pattern, defaultdict(list)
    for count, name in enumerate(_walk(str(root), "", ()), 1):
        limits.check(str(root), count, limits.FILES, "files or more")
        base = name.rpartition("/")[2]
        if not pattern or any(fnmatchcase(each.lower(), pattern.lower()) for each in (name, base)):
            found[_kind(base)].append(name)
    kind = _choose(found, root, fitter)
    paths = [root / name for name in found[kind]]
    if left := [name for other, names in found.items() if other not in (kind, _TEXT, None) for name in names]:
        others = f"{len(left):,} file(s) of another kind, such as {left[0]}"
        warnings.warn(f"{root} is read as {kind}, which leaves out {others}", stacklevel=2)

    def label(path: Path) -> str:
        return path.relative_to(root).as_posix()

    if kind == _TEXT:
        return passages.read_files(paths, label, fitter)
    return _test_data(root, paths, fitter) if kind == _TEST else samplefiles.read(paths, label, fitter)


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
    return _TEST if protos.INPUT.fullmatch(name) else _KINDS.get(os.path.splitext(name)[1].lower(), _OTHER)


def _choose(found: dict[str | None, list[str]], root: Path, fitter: Fitter) -> str:
    given = fitter.options.given()
    if _TEXT in found and passages.is_wanted(fitter):
        return _TEXT
    if _IMAGE in found and not (IMAGES - ARRAYS).isdisjoint(given):
        return _IMAGE
    kinds = [kind for kind in found if kind and kind not in (_TEXT, _OTHER)]
    if len(kinds) > 1:
        held = " and ".join(f"{kind} ({len(found[kind]):,}, such as {found[kind][0]})" for kind in kinds)
        suffix = Path(max((found[kind] for kind in kinds), key=len)[0]).suffix
        raise CalibError(f"{root} holds {held}: choose one kind, as with --pattern '*{suffix}'")
    if kinds or _OTHER in found:
        return kinds[0] if kinds else _OTHER
    matching = f" that match --pattern {given['pattern']!r}" if "pattern" in given else ""
    hint = ". For its text files, give --tokenizer" if _TEXT in found else ""
    raise CalibError(f"there are no samples in {root}: it has no images, .npy, .npz, .pb or raw files{matching}{hint}")


def _test_data(root: Path, paths: list[Path], fitter: Fitter) -> DataSource:
    fitter.options.only(ARRAYS | {"pattern"}, _TEST)
    sets: dict[Path, list[Path]] = defaultdict(list)
    for path in paths:
        sets[path.parent].append(path)
    folders = list(sets)

    def item(position: int) -> DataItem:
        folder = folders[position]
        label = files.label(folder.relative_to(root).as_posix() if folder != root else root.resolve().name)
        return DataItem(label, str(folder), partial(protos.load, sets[folder], fitter, str(folder)))

    return DataSource(item, len(folders), paths)
