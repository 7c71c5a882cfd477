"""What a dump keeps of the data options, and how later commands take their preprocessing from it."""

import json
import os
import shlex
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple

from calib.core.errors import CalibError
from calib.io.readers import choosing, files
from calib.io.readers.images import processors
from calib.io.readers.options import GEOMETRY, DataOptions, Resize, flag, parse
from calib.io.readers.sound import extractors
from calib.io.readers.source import DataSource
from calib.io.readers.text.tokens import settings_hash, tokenizer_file, tokenizer_hash

_STEPS = (
    GEOMETRY,
    {"interpolation"},
    {"bit_depth"},
    {"scale", "mean", "std", "bgr", "integer_pixels"},
    {"layout"},
    {"cast"},
    {"sample_rate"},
    {"standardize", "log_mel"},
    {"window", "overlap"},
    {"max_length"},
)
"""The options of each step of preprocessing. A step is taken whole, either from the recording or from the user."""
_NAMES = {"field", "rename"}
"""These describe a file and not the model, so it is no surprise if they differ."""
_PREPROCESSING = _NAMES.union(*_STEPS, ["tokenizer"])


class InheritedOptions(NamedTuple):
    """The options to read data with, and what to tell the user of them."""

    options: dict[str, Any]
    notes: list[str]
    warnings: list[str]


def as_json(options: DataOptions, source: DataSource, integer_pixels: bool) -> str:
    """The options as a dump keeps them: with what files of settings said, and with no path and nothing on labels."""
    kept = {
        name: value
        for name, value in (options.given() | dict(source.resolved)).items()
        if value is not None and name != "labels" and not isinstance(value, Path)
    }
    if source.kind == "arrays" and integer_pixels:
        kept["integer_pixels"] = True
    if not _PREPROCESSING.isdisjoint(kept):
        kept["kind"] = source.kind
    return json.dumps(kept, sort_keys=True)


def inherit(recorded: str, data: Any, given: Mapping[str, Any], near: Sequence[Path]) -> InheritedOptions:
    """See `calib.api.data.inherit_options`."""
    kept = files.parse_json(recorded, "the record of the data options")
    if not isinstance(kept, dict):
        raise CalibError("the record of the data options is damaged: it is not a JSON object")
    given = {name: value for name, value in given.items() if value is not None}
    now, kind = parse(given), kept.get("kind")
    # A dump of version 0.1 has no kind, and names its files of settings without saying what they held.
    if not isinstance(kind, str) or kind not in choosing.possible_kinds(data, now.pattern):
        return InheritedOptions(given, [], [])
    before = parse({name: value for name, value in kept.items() if name in _PREPROCESSING - {"tokenizer"}}).given()
    if kind == "text":
        before.pop("field" if choosing.is_plain_text(data, now.pattern) else "window", None)
    stated = (extractors if kind == "sound" else processors).applied(now)[0] if kind in ("images", "sound") else now
    taken = {name: before[name] for name in sorted(_NAMES & before.keys() - given.keys())}
    warnings = []
    for step in _STEPS:
        old, new = ({name: each[name] for name in each if name in step} for each in (before, stated.given()))
        if not new and step.isdisjoint(given):
            taken |= old
        elif _effect(old) != _effect(new):
            warnings.append(f"the data is read with {_flags(new)}, but the recording's was read with {_flags(old)}")
    if "tokenizer" in kept:
        name = Path(str(kept["tokenizer"])).name
        if now.tokenizer is None:
            taken["tokenizer"] = _find_tokenizer(name, kept, [*near, *_paths(data), Path()])
        elif tokenizer_hash(tokenizer_file(now.tokenizer)) != kept.get("tokenizer_hash"):
            warnings.append(f"--tokenizer {now.tokenizer} differs from the {name} that the recording was made with")
    notes = [f"The data is read as the recording's was: {_flags(taken)}"] if taken else []
    return InheritedOptions(taken | given, notes, warnings)


def _effect(step: dict[str, Any]) -> dict[str, Any]:
    """A step without the ways of writing it that make no difference."""
    effect: dict[str, Any] = {}
    for name, value in step.items():
        if name in ("scale", "mean", "std"):
            numbers = [f"{each:.6g}" for each in (value if isinstance(value, tuple) else [value])]
            value = numbers[0] if len(set(numbers)) == 1 else tuple(numbers)
        neutral = {("scale", "1"), ("mean", "0"), ("std", "1"), ("interpolation", "bilinear")}
        if (name, value) not in neutral and name not in ("integer_pixels", "round_crop"):
            effect[name] = value
    return effect


def _flags(options: Mapping[str, Any]) -> str:
    """Options as they would be typed."""
    return " ".join(filter(None, (_flag(name, value) for name, value in options.items()))) or "no such option"


def _flag(name: str, value: Any) -> str:
    if name in ("round_crop", "integer_pixels", "log_mel"):
        return {"integer_pixels": "(for integers)", "log_mel": "(Whisper's spectrogram)"}.get(name, "")
    if value is True:
        return flag(name)
    if name == "rename":
        return " ".join(f"--rename {shlex.quote(f'{old}={new}')}" for old, new in value.items())
    if isinstance(value, Resize):
        sides = [value.shortest, value.longest and f"long:{value.longest}"]
        text = "x".join(map(str, value.exact)) if value.exact else ", ".join(str(side) for side in sides if side)
    elif isinstance(value, tuple):
        text = ("x" if name == "crop" else ",").join(f"{each:g}" for each in value)
    elif isinstance(value, float):
        text = f"1/{1 / value:g}" if value < 1 else f"{value:g}"
    else:
        text = shlex.quote(value[:200] + "..." if isinstance(value, str) and len(value) > 200 else str(value))
    return f"{flag(name)} {text}"


def _paths(data: Any) -> list[Path]:
    return [Path(data)] if isinstance(data, str | os.PathLike) else []


def _find_tokenizer(name: str, kept: dict[str, Any], near: Sequence[Path]) -> Path:
    """A copy of the recording's tokenizer, for choice with the same settings beside it.

    Many models share a tokenizer. So beyond the folders of `near`, a copy with other settings is another model's.
    """
    folders = list(dict.fromkeys((path if path.is_dir() else path.parent).absolute() for path in near))
    copies = []
    for folder in _places(folders):
        with suppress(CalibError):  # A file that cannot be read is not the one.
            if os.path.isfile(folder / name) and tokenizer_hash(folder / name) == kept.get("tokenizer_hash"):
                settings = settings_hash(folder)
                if settings == kept.get("settings_hash"):
                    return folder / name
                if settings is None or folder in folders:
                    copies.append(folder / name)
    if copies:
        return copies[0]
    raise CalibError(
        f"the recording's text was read with a {name} that is not beside the model or the data, nor in the working "
        "folder or Hugging Face's cache. Give it with --tokenizer"
    )


def _places(folders: Sequence[Path]) -> Iterator[Path]:
    """Some folders, then the one above and those below each, and then the models that were downloaded."""
    yield from folders
    for folder in folders:
        yield folder.parent
        yield from sorted(folder.glob("*/"))
    home = os.environ.get("HF_HOME") or Path(os.environ.get("XDG_CACHE_HOME") or "~/.cache", "huggingface")
    cache = Path(os.environ.get("HF_HUB_CACHE") or Path(home, "hub")).expanduser()
    yield from sorted(cache.glob("models--*/snapshots/*"))
