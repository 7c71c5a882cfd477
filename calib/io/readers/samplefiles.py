"""Files that hold one sample each, or one input of it, whether a folder or a list names them."""

from collections.abc import Sequence
from contextlib import closing
from functools import partial
from pathlib import Path
from typing import Any

from calib.core.dataset import Feed, InputSpec
from calib.core.errors import CalibError
from calib.io.readers import files, labels
from calib.io.readers.arrays import npy, protos, raw
from calib.io.readers.fitting import Fitter
from calib.io.readers.images import decoding
from calib.io.readers.options import ARRAYS, IMAGES, SOUND
from calib.io.readers.sound import clips
from calib.io.readers.source import DataItem, DataKind, DataSource, SampleFile

NUMPY = frozenset({".npy", ".npz"})
RAW = frozenset({".raw", ".bin", ".dat", ".data"})
PICKLES = frozenset({".pkl", ".pickle", ".pt", ".pth", ".joblib"})


def read(listed: Sequence[SampleFile], fitter: Fitter) -> DataSource:
    """A sample from each file. They are all of the first one's kind."""
    paths = [file.path for file in listed]
    if paths and kind(paths[0]) == "sound":
        fitter.options.only(SOUND | {"pattern"}, "sound")
        return clips.read(listed, fitter)
    if paths and kind(paths[0]) == "images":
        fitter.options.only(IMAGES | {"pattern"}, "images")
        decoder = decoding.ImageDecoder(fitter)
        return DataSource(
            lambda position: listed[position].item(decoder.load),
            len(paths),
            [*paths, *decoder.files],
            kind="images",
            resolved=decoder.options.given(),
        )
    fitter.options.only(ARRAYS | {"pattern"}, "files of arrays")
    return DataSource(lambda position: array_item(listed[position], fitter), len(paths), paths)


def read_one(path: Path, fitter: Fitter) -> DataSource:
    """A dataset of one file."""
    return read([SampleFile(path, path.name)], fitter)


def kind(path: Path) -> DataKind:
    """What a file's name says that it holds."""
    suffix = path.suffix.lower()
    return "images" if suffix in decoding.SUFFIXES else "sound" if suffix in clips.SUFFIXES else "arrays"


def array_item(file: SampleFile, fitter: Fitter) -> DataItem:
    """The item in a file that has all the inputs, and in the case of an .npz perhaps their labels."""
    item = file.item(partial(_sample, fitter=fitter))
    if fitter.options.labels is None:
        return item
    if file.path.suffix.lower() != ".npz":
        raise CalibError(f"--labels names an array of an .npz file, which {file.path} is not")
    # How the labels are split depends on the rows of the feed, so it is read now.
    feed = item.load()
    with closing(npy.Archive(file.path)) as archive:
        truth = labels.per_row(archive.read(fitter.options.labels), feed, fitter, item.where)
    return item._replace(load=feed.copy, labels=truth, labels_whole_file=False)


def value(path: Path, spec: InputSpec, fitter: Fitter) -> Any:
    """What a file holds for one input."""
    if path.suffix.lower() == ".npy":
        return npy.read_array(path)
    if path.suffix.lower() == ".pb":
        return protos.read(path, spec)
    return _raw(path, [spec], fitter)[spec.name]


def refuse_pickle(path: Path) -> None:
    """Refuse a file whose name is a pickle's."""
    if path.suffix.lower() in PICKLES:
        raise CalibError(
            f"{path} is a pickle, which is never loaded since it can run code. "
            "Save the arrays as .npy or .npz, or read it yourself in a loader.py:function"
        )


def _sample(path: Path, fitter: Fitter) -> Feed:
    where, suffix = str(path), path.suffix.lower()
    if suffix == ".npz":
        files.check(path)
        with closing(npy.Archive(path)) as archive:
            names = fitter.match(labels.set_aside(list(archive.members), fitter.options, where), where)
            return fitter.fit({name: archive.read(member) for name, member in names.items()}, where)
    if suffix in (".npy", ".pb"):
        spec = fitter.sole(where)
        return fitter.fit({spec.name: value(path, spec, fitter)}, where)
    return fitter.fit(_raw(path, fitter.required, fitter), where)


def _raw(path: Path, specs: Sequence[InputSpec], fitter: Fitter) -> dict[str, Any]:
    refuse_pickle(path)
    suffix = path.suffix.lower()
    if kind(path) != "arrays" or suffix == ".npz":
        raise CalibError(f"{path} cannot be mixed with files of other kinds: it must be the only file of its sample")
    content = files.content(path)
    raw.refuse_other_formats(content, specs, path)
    # Any size fits an open axis, so only a file that is named as raw may set one.
    return raw.unpack(content, specs, fitter, str(path), suffix in RAW or not suffix.strip(".0123456789"))
