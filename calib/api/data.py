"""Open what a DATA argument names."""

import os
import re
from collections.abc import Iterable, Mapping, Sequence
from itertools import chain
from pathlib import Path
from typing import Any

import xxhash
from numpy.typing import NDArray

from calib.core.dataset import Dataset, DatasetInfo, InputSpec
from calib.core.errors import CalibError
from calib.exec.run.hashing import digest
from calib.io.readers import files, labels, recorded, settings
from calib.io.readers.arrays import npy
from calib.io.readers.batching import Batcher
from calib.io.readers.choosing import is_plain_text, open_source, possible_kinds
from calib.io.readers.fitting import Fitter
from calib.io.readers.options import parse
from calib.io.readers.recorded import InheritedOptions
from calib.io.readers.selection import select
from calib.io.readers.text import tokens

_WINDOW = 256
"""The tokens in a window of running text, for a model that generates text."""
_CAUSAL = re.compile("ForCausalLM|LMHeadModel")
"""How transformers names the classes of such models."""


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
    steps = {key: value for key, value in options.given().items() if key != "labels" and not isinstance(value, Path)}
    known = name if source.files else None, source.count, digest(feed), steps
    identity = xxhash.xxh3_128_hexdigest(repr(known).encode())
    info = DatasetInfo(
        name, identity, recorded.as_json(options, source, fitter.saw_integer_pixels), options.random is not None
    )
    return Dataset(
        info,
        samples,
        count,
        [*source.files, *filter(None, [options.classes])],
        labels.classes(options, source.class_folders),
    )


def inherit_options(
    recorded_options: str, data: Any, given: Mapping[str, Any], near: Iterable[str | os.PathLike[str]] = ()
) -> InheritedOptions:
    """The options for reading `data` as a recording's data was read, with sentences that say so.

    Each step of preprocessing that `given` leaves out is taken from the recording, and one that differs draws a
    warning. Nothing is taken for data of another kind, and never a choice of samples such as a limit.

    Args:
        recorded_options: The recording's `DatasetInfo.options`.
        data: What `open_dataset` will be given. Nothing is drawn from it.
        given: The data options that the user gave now.
        near: Files or folders, such as the model and the dump, around which the recording's tokenizer is looked for.
    """
    return recorded.inherit(recorded_options, data, given, [Path(path) for path in near])


def folder_options(folder: str | os.PathLike[str], data: Any, pattern: str | None = None) -> dict[str, Any]:
    """The options that an onnxruntime-genai or Optimum folder implies for `data`. The user's own go on top of them.

    The chat template and the names of classes are then found beside the tokenizer or preprocessor.
    """
    folder, kinds = Path(folder), possible_kinds(data, pattern)
    if "text" in kinds and tokens.tokenizer_in(folder):
        config, paths = tokens.model_settings(folder)
        with files.reading(folder, "a model's folder"):
            generates = folder / "genai_config.json" in paths or _CAUSAL.search(
                " ".join(config.get("architectures", ()))
            )
            window = min(_WINDOW, tokens.stated_limit(config) or _WINDOW)
        return {"tokenizer": folder} | ({"window": window} if generates and is_plain_text(data, pattern) else {})
    has_settings = any(settings.preprocessor_in(folder, kind) for kind in kinds if kind in ("images", "sound"))
    return {"preprocessor": folder} if has_settings else {}


def set_files(values: Mapping[str, Any] | None) -> list[Path]:
    """The files that `--set` reads."""
    return [Path(value) for value in (values or {}).values() if isinstance(value, os.PathLike)]


def read_array(path: str | os.PathLike[str]) -> NDArray[Any]:
    """The array in one .npy file, read-only. Pickles are refused."""
    return npy.read_array(Path(path))
