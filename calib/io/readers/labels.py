"""Find the ground truth in data, and the names of a model's classes."""

import re
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from calib.core.conform import listing
from calib.core.dataset import Feed
from calib.core.errors import CalibError
from calib.core.labels import Classes, Label
from calib.io.readers import files
from calib.io.readers.arrays import npy
from calib.io.readers.fitting import Fitter
from calib.io.readers.options import DataOptions
from calib.io.readers.source import DataItem, DataSource

_NUMBER = re.compile(r"[-+]?([0-9]+\.?[0-9]*|\.[0-9]+)([eE][-+]?[0-9]{1,2})?")
_SYNSET = re.compile(r"^(n[0-9]{8})\s+")
"""WordNet's id, with which ImageNet's lists of classes start a line, and which names its folders."""
_SPLIT = re.compile(r"train(ing)?|val(id(ation)?)?|dev|eval|test(ing)?", re.IGNORECASE)


def as_label(value: Any, where: str) -> Label:
    """One row's label in its plain form: "1", 1.0, True and array([1]) are all 1."""
    if not isinstance(value, str | bytes | dict | None):
        with files.reading(where, "a label"):
            array = np.array(value.detach().cpu().numpy() if hasattr(value, "detach") else value)
        if array.size != 1:
            return array
        value = array.item()
    if isinstance(value, bytes):
        value = value.decode(errors="replace")
    if isinstance(value, str):
        value = value.strip()
        value = float(value) if _NUMBER.fullmatch(value) else value
    if value is None or value == "" or value != value:
        raise CalibError(f"{where} has no label, though --labels was given")
    return int(value) if isinstance(value, int | float) and float(value).is_integer() else value


def per_row(value: Any, feed: Feed, fitter: Fitter, where: str) -> tuple[Label, ...]:
    """The labels of an item that may be one row or a batch."""
    rows = fitter.rows(feed) or 1
    is_several = isinstance(value, list | tuple) or len(getattr(value, "shape", ())) > 0
    count = len(value) if is_several else None
    if count == rows:
        return tuple(as_label(each, where) for each in value)
    if rows > 1:
        raise CalibError(f"{where} is a batch of {rows:,} rows, but has {count or 1:,} label(s)")
    return (as_label(value, where),)


def set_aside(names: Sequence[Any], options: DataOptions, where: str) -> list[Any]:
    """The names of some arrays or fields, without the one that --labels names."""
    if options.labels is not None and options.labels not in names:
        raise CalibError(f"--labels names {options.labels!r}, but {where} holds {listing(names)}")
    return [name for name in names if name != options.labels]


def split_item(item: Any, options: DataOptions, where: str) -> tuple[Any, Any]:
    """A dict or a tuple from Python without its labels, and those."""
    name = options.labels or ""
    if isinstance(item, Mapping):
        return {key: item[key] for key in set_aside(list(item), options, where)}, item[name]
    if isinstance(item, tuple | list) and re.fullmatch("-?[0-9]+", name) and -len(item) <= int(name) < len(item):
        rest = list(item)
        label = rest.pop(int(name))
        return tuple(rest), label
    raise CalibError(
        f"--labels names {name!r}, but {where} is a {type(item).__name__} without it. "
        "Give a key of each dict, or a position in each tuple, such as 1"
    )


def from_array(source: DataSource, path: Path, fitter: Fitter) -> DataSource:
    """The same data, with a row of a .npy file as the label of each item."""
    files.check(path)
    array, items = npy.open_array(path), source.items
    count = array.shape[0] if array.shape else 1
    # Text is counted only as far as --limit.
    counted = source.count is not None and (source.count != fitter.options.limit or count < source.count)
    if not array.shape or (counted and count != source.count):
        raise CalibError(f"{path} has {count:,} label(s), but the data has {source.count:,} samples")

    def labelled(position: int, item: DataItem) -> DataItem:
        if position >= count:
            raise CalibError(f"{path} has only {count:,} labels, and none for {item.where}")
        label = as_label(array[position : position + 1][0], f"{path}, row {position}")
        return item._replace(labels=(label,), labels_whole_file=True)

    source = replace(source, files=[*source.files, path], class_folders=())
    if isinstance(items, Iterator):
        return replace(source, items=(labelled(*each) for each in enumerate(items)))
    return replace(source, items=lambda position: labelled(position, items(position)))


def from_folders(names: Sequence[str]) -> tuple[list[Label], tuple[Label, ...]] | None:
    """The label of each file, given its relative path, and the distinct labels in order. None without class folders.

    The classes are the first level of the tree that has several folders, unless those are splits such as train
    and val. Every file must lie within one of them.
    """
    parts = [name.split("/")[:-1] for name in names]
    for depth in range(min(map(len, parts))):
        folders = sorted({each[depth] for each in parts})
        if len(folders) > 1 and not all(map(_SPLIT.fullmatch, folders)):
            labels = {folder: int(folder) if re.fullmatch("[0-9]+", folder) else folder for folder in folders}
            return [labels[each[depth]] for each in parts], tuple(labels.values())
    return None


def classes(options: DataOptions, folders: tuple[Label, ...]) -> Classes:
    """The model's classes, from --classes or else from a config.json beside its tokenizer or preprocessor."""
    if options.classes:
        path = options.classes / "config.json" if options.classes.is_dir() else options.classes
        if not (names := _class_names(path)):
            raise CalibError(f"{path} names no classes: give a name on each line, or a config.json with id2label")
        return Classes(_indices(names), path.name, folders)
    settings = options.tokenizer or options.preprocessor
    if not settings:
        return Classes(folders=folders)
    path = (settings if settings.is_dir() else settings.parent) / "config.json"
    # The user did not ask for this file. If it is missing or damaged, a label that needs it asks for --classes.
    with suppress(CalibError):
        # In a column, a number is the index itself unless the user says otherwise, even if classes are named 1 to 5.
        indices = {name: at for name, at in _indices(_class_names(path)).items() if folders or not name.isdecimal()}
        return Classes(indices, path.name, folders)
    return Classes(folders=folders)


def _class_names(path: Path) -> dict[int, str]:
    """From lines of text, a JSON list, Hugging Face's or timm's config.json, or Keras's imagenet_class_index.json."""
    if path.suffix.lower() != ".json":
        files.check(path)
        return dict(enumerate(line for _, line in files.lines(path)))
    found = files.whole_json(path)
    if isinstance(found, dict):
        found = found.get("id2label") or found.get("label_names") or found
    if isinstance(found, list):
        found = {str(index): name for index, name in enumerate(found)}
    if not isinstance(found, dict) or not all(map(str.isdecimal, found)):
        return {}
    return {int(at): ",".join(map(str, name)) if isinstance(name, list) else str(name) for at, name in found.items()}


def _indices(names: Mapping[int, str]) -> dict[str, int]:
    """By whole name and by each of its synonyms, as in "tench, Tinca tinca". A name of two classes is left out."""
    whole, synonyms = defaultdict(set), defaultdict(set)
    for index, name in names.items():
        whole[name.casefold()].add(index)
        for synonym in _SYNSET.sub(r"\1,", name).split(","):
            synonyms[synonym.strip().casefold()].add(index)
    return {name: min(found) for name, found in (synonyms | whole).items() if len(found) == 1}
