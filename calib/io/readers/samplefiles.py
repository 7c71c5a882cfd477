"""Files that hold one sample each, or one input of it, whether a folder or a list names them."""

from collections.abc import Callable, Sequence
from contextlib import closing
from functools import partial
from pathlib import Path
from typing import Any

from calib.core.dataset import Feed, InputSpec
from calib.core.errors import CalibError
from calib.io.readers import files
from calib.io.readers.arrays import npy, protos, raw
from calib.io.readers.fitting import Fitter
from calib.io.readers.images import decoding
from calib.io.readers.options import ARRAYS, IMAGES
from calib.io.readers.source import DataItem, DataSource

NUMPY = frozenset({".npy", ".npz"})
RAW = frozenset({".raw", ".bin", ".dat", ".data"})
PICKLES = frozenset({".pkl", ".pickle", ".pt", ".pth", ".joblib"})
_SIGNATURES = {b"\x93NUMPY": ".npy", b"\x89HDF\r\n\x1a\n": ".h5"}


def read(paths: Sequence[Path], label: Callable[[Path], str], fitter: Fitter) -> DataSource:
    """A sample from each file. They are all images, or none is."""
    load: Callable[[Path], Feed]
    if paths and is_image(paths[0]):
        fitter.options.only(IMAGES | {"pattern"}, "images")
        decoder = decoding.Decoder(fitter)
        load, settings = decoder.load, decoder.files
    else:
        fitter.options.only(ARRAYS | {"pattern"}, "files of arrays")
        load, settings = partial(sample, fitter=fitter), []

    def item(position: int) -> DataItem:
        path = paths[position]
        return DataItem(files.label(label(path)), str(path), partial(load, path))

    return DataSource(item, len(paths), [*paths, *settings])


def read_one(path: Path, fitter: Fitter) -> DataSource:
    """A dataset of one sample."""
    return read([path], lambda path: path.name, fitter)


def is_image(path: Path) -> bool:
    """Whether the name is an image's."""
    return path.suffix.lower() in decoding.SUFFIXES


def sample(path: Path, fitter: Fitter) -> Feed:
    """The feed in a file that has all the inputs."""
    where, suffix = str(path), path.suffix.lower()
    if suffix == ".npz":
        files.check(path)
        with closing(npy.Archive(path)) as archive:
            names = fitter.match(list(archive.members), where)
            return fitter.fit({name: archive.read(member) for name, member in names.items()}, where)
    if suffix in (".npy", ".pb"):
        spec = fitter.sole(where)
        return fitter.fit({spec.name: value(path, spec, fitter)}, where)
    return fitter.fit(_raw(path, fitter.required, fitter), where)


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


def _raw(path: Path, specs: Sequence[InputSpec], fitter: Fitter) -> dict[str, Any]:
    refuse_pickle(path)
    suffix = path.suffix.lower()
    if is_image(path) or suffix == ".npz":
        raise CalibError(f"{path} cannot be mixed with files of other kinds: it must be the only file of its sample")
    # Any size fits an open axis, so a .wav, a .csv or a dump named stats.bin would pass for numbers.
    content = files.content(path)
    if named := next((name for start, name in _SIGNATURES.items() if content.startswith(start)), None):
        raise CalibError(f"{path} holds a {named} file, not raw bytes: end its name with {named}")
    return raw.unpack(content, specs, fitter, str(path), suffix in RAW or not suffix.strip(".0123456789"))
