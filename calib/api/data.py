"""Open what a DATA argument names."""

import os
from collections.abc import Mapping, Sequence
from itertools import chain
from pathlib import Path
from typing import Any

import xxhash
from numpy.typing import NDArray

from calib.core.dataset import Dataset, DatasetInfo, InputSpec
from calib.core.errors import CalibError
from calib.exec.stats.accumulator import digest
from calib.io.readers.arrays import npy
from calib.io.readers.batching import Batcher
from calib.io.readers.choosing import open_source
from calib.io.readers.fitting import Fitter
from calib.io.readers.options import parse
from calib.io.readers.selection import select


def open_dataset(data: Any, specs: Sequence[InputSpec], **data_options: Any) -> Dataset:
    """Samples for a model that takes `specs`, from a path or an iterable. docs/data.md gives the options.

    The first item is read at once, so data that is empty or does not suit the model is refused here.
    """
    options = parse(data_options)
    fitter = Fitter(specs, options)
    name, source = open_source(data, fitter)
    items = select(source, options)
    first = next(items, None)
    if first is None:
        place = data if isinstance(data, str | os.PathLike) else f"the {name}"
        used = "; an iterator or a reader can be drawn only once" if source.count is None and not source.files else ""
        raise CalibError(f"there are no samples in {place}{used}")
    feed = first.load()
    batcher = Batcher(fitter, feed, first.where, source.fill)
    samples = batcher.samples(chain([first._replace(load=feed.copy)], items))
    count = source.count and -(-min(source.count, options.limit or source.count) // batcher.group)
    # Later samples stay out of the identity, so that one may be mended between a run and its other shards. The first
    # has just been read without fault, and shows the effect of any file of settings.
    settings = {key: value for key, value in options.given().items() if not isinstance(value, Path)}
    known = name if source.files else None, source.count, digest(feed), settings
    identity = xxhash.xxh3_128_hexdigest(repr(known).encode())
    info = DatasetInfo(name, identity, options.as_json(), options.random is not None)
    return Dataset(info, samples, count, list(source.files))


def set_files(values: Mapping[str, Any] | None) -> list[Path]:
    """The files that `--set` reads."""
    return [Path(value) for value in (values or {}).values() if isinstance(value, os.PathLike)]


def read_array(path: str | os.PathLike[str]) -> NDArray[Any]:
    """The array in one .npy file, read-only. Pickles are refused."""
    return npy.read_array(Path(path))
