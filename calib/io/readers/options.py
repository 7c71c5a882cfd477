"""The options for reading data: their values, from Python or as typed, and which data each applies to."""

import difflib
import math
import operator
import os
import re
from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass, fields
from pathlib import Path
from typing import Any, NamedTuple

from calib.core.errors import CalibError

SELECTION = frozenset({"limit", "shuffle", "seed", "batch_size", "classes"})
"""These apply to data of every kind."""
PIXELS = frozenset({"scale", "mean", "std", "bgr", "layout"})
ARRAYS = PIXELS | {"cast", "rename", "labels", "integer_pixels"}
_INTERNAL = {"round_crop", "log_mel", "integer_pixels"}
"""Options that come from a preprocessor's file or from a dump, and not from users."""
GEOMETRY = frozenset({"resize", "crop", "round_crop", "letterbox", "multiple_of"})
IMAGES = PIXELS | GEOMETRY | {"interpolation", "bit_depth", "preprocessor"}
SOUND = frozenset({"sample_rate", "window", "overlap", "standardize", "log_mel", "scale", "cast", "preprocessor"})
TEXT = frozenset({"tokenizer", "field", "max_length", "window", "rename", "labels"})
TABLE = ARRAYS | {"field"}
INTERPOLATIONS = ("nearest", "lanczos", "bilinear", "bicubic", "box", "hamming")
"""In the order of Pillow's numbers for them."""


class Resize(NamedTuple):
    """An exact (height, width), or the lengths of sides when the aspect is kept. With both, `longest` is a cap."""

    exact: tuple[int, int] | None = None
    shortest: int | None = None
    longest: int | None = None


class LogMel(NamedTuple):
    """The form of Whisper's spectrogram: its mel bands, then in samples a frame, the step between two, and a clip."""

    bands: int
    fft: int
    hop: int
    length: int


@dataclass(frozen=True)
class DataOptions:
    """The data keywords of the public functions, checked."""

    limit: int | None = None
    shuffle: bool = False
    seed: int = 0
    batch_size: int | None = None
    random: int | None = None
    pattern: str | None = None
    rename: Mapping[str, str] | None = None
    cast: bool = False
    scale: float | None = None
    mean: tuple[float, ...] | None = None
    std: tuple[float, ...] | None = None
    bgr: bool = False
    layout: str | None = None
    resize: Resize | None = None
    crop: tuple[int, int] | None = None
    letterbox: bool = False
    multiple_of: int | None = None
    interpolation: str | None = None
    preprocessor: Path | None = None
    tokenizer: Path | None = None
    field: str | None = None
    max_length: int | None = None
    labels: str | None = None
    classes: Path | None = None
    bit_depth: int | None = None
    window: int | None = None
    sample_rate: int | None = None
    overlap: int | None = None
    standardize: bool = False
    # The rest have no flags. They let a dump state in full what a preprocessor's file or a recording did.
    round_crop: bool = False
    """Round a crop's offset to the nearest even number where it is a half, as torchvision does, and not down."""
    log_mel: LogMel | None = None
    integer_pixels: bool = False
    """Normalize only arrays of integers, and take floats to be normalized already."""

    def given(self) -> dict[str, Any]:
        """Those that are not at their defaults."""
        return {f.name: getattr(self, f.name) for f in fields(self) if getattr(self, f.name) != f.default}

    def only(self, names: Collection[str], kind: str) -> None:
        """Refuse any that was given besides `names` and those that apply to all data."""
        for name in self.given():
            if name not in names and name not in SELECTION:
                raise CalibError(f"{flag(name)} does not apply to {kind}")


def flag(name: str) -> str:
    """The flag for a keyword."""
    return f"--{name.replace('_', '-')}"


def parse(keywords: Mapping[str, Any]) -> DataOptions:
    """Check the keywords. None stands for the default."""
    for name in keywords:
        if name not in _VALUES:
            near = difflib.get_close_matches(name, _VALUES, 1)
            shown = [each for each in _VALUES if each not in _INTERNAL]
            hint = f"did you mean {near[0]!r}?" if near else f"those for data are {', '.join(shown)}"
            raise CalibError(f"there is no keyword {name!r}; {hint}")
    options = DataOptions(**{name: parse_value(name, value) for name, value in keywords.items() if value is not None})
    if options.seed and not (options.shuffle or options.random):
        raise CalibError("--seed applies only with --shuffle or --random")
    return options


def parse_value(name: str, value: Any) -> Any:
    """One option's value, from its Python form or from the text of its flag."""
    read, expected = _VALUES[name]
    try:
        return read(value)
    except (ValueError, TypeError, ArithmeticError) as error:
        raise CalibError(f"{flag(name)} takes {expected}, not {value!r}") from error


def _whole(value: Any, least: int = 1) -> int:
    spelt = isinstance(value, str) or (isinstance(value, float) and value.is_integer())
    number = int(value) if spelt else operator.index(value)
    if isinstance(value, bool) or not least <= number < 1 << 63:
        raise ValueError
    return number


def _switch(value: Any) -> bool:
    if value not in (True, False):
        raise ValueError
    return bool(value)


def _number(value: Any) -> float:
    top, slash, bottom = value.partition("/") if isinstance(value, str) else (value, "", "")
    number = float(top) / float(bottom) if slash else float(top)
    if not math.isfinite(number):
        raise ValueError
    return number


def _positive(value: Any) -> float:
    if _number(value) <= 0:
        raise ValueError
    return _number(value)


def _parts(value: Any, separators: str) -> list[Any]:
    if isinstance(value, str):
        return re.split(separators, value.strip("[]() ").lower())
    return list(value) if isinstance(value, Collection) else [value]


def _each(read: Callable[[Any], float]) -> Callable[[Any], tuple[float, ...]]:
    return lambda value: tuple(map(read, _parts(value, r"\s*,\s*|\s+") or [None]))


def _size(value: Any) -> tuple[int, int]:
    sides = _parts(value, "[x,]")
    height, width = sides * 2 if len(sides) == 1 else sides
    return _whole(height), _whole(width)


def _resize(value: Any) -> Resize:
    if isinstance(value, list | tuple) and len(value) == 3 and None in value and any(value):
        # A Resize, or the list that JSON makes of one.
        exact, shortest, longest = value
        return Resize(exact and _size(exact), shortest and _whole(shortest), longest and _whole(longest))
    if isinstance(value, str) and value.startswith("long:"):
        return Resize(longest=_whole(value.removeprefix("long:")))
    return Resize(shortest=_size(value)[0]) if len(_parts(value, "[x,]")) == 1 else Resize(_size(value))


def _rate(value: Any) -> int:
    if not 100 <= _whole(value) <= 1_000_000:
        raise ValueError
    return _whole(value)


def _log_mel(value: Any) -> LogMel:
    form = LogMel(*map(_whole, value))
    # The bounds keep a spectrogram within memory.
    if not form.hop <= form.fft < form.length or form.bands > form.fft or form.length // form.hop * form.fft > 1 << 27:
        raise ValueError
    return form


def _label_name(value: Any) -> str:
    if isinstance(value, bool) or not isinstance(value, str | int | os.PathLike) or not str(value):
        raise ValueError
    return str(value)


def _choice(*choices: str) -> tuple[Callable[[Any], str], str]:
    return lambda value: choices[choices.index(str.lower(value))], f"one of {', '.join(choices)}"


_COUNT = _whole, "a whole number of at least 1"
_SWITCH = _switch, "True or False"
_VALUES: dict[str, tuple[Callable[[Any], Any], str]] = {
    "limit": _COUNT,
    "shuffle": _SWITCH,
    "seed": (lambda value: _whole(value, 0), "a whole number of at least 0"),
    "batch_size": _COUNT,
    "random": _COUNT,
    "pattern": (str.strip, "a pattern such as '*.npy'"),
    "rename": (lambda value: dict(value) or None, "a mapping of the data's names to the model's"),
    "cast": _SWITCH,
    "scale": (_positive, "a positive number such as 1/255"),
    "mean": (_each(_number), "one number, or one a channel such as 0.485,0.456,0.406"),
    "std": (_each(_positive), "one positive number, or one a channel such as 0.229,0.224,0.225"),
    "bgr": _SWITCH,
    "layout": _choice("nchw", "nhwc"),
    "resize": (_resize, "HEIGHTxWIDTH, the shorter side such as 256, or the longer such as long:960"),
    "crop": (_size, "a size such as 224, or HEIGHTxWIDTH"),
    "letterbox": _SWITCH,
    "multiple_of": _COUNT,
    "interpolation": _choice(*INTERPOLATIONS),
    "preprocessor": (Path, "the path of a preprocessor_config.json"),
    "tokenizer": (Path, "the path of a tokenizer.json"),
    "field": (str.strip, "the name of a field"),
    "max_length": _COUNT,
    "bit_depth": (lambda value: 8 + range(8, 17).index(_whole(value)), "a whole number from 8 to 16"),
    "window": (lambda value: _whole(value, 0) or None, "a whole number, or 0 for none"),
    "sample_rate": (_rate, "a rate in Hz from 100 to 1000000, such as 16000"),
    "overlap": (lambda value: _whole(value, 0) or None, "a whole number of at least 0"),
    "standardize": _SWITCH,
    "round_crop": _SWITCH,
    "log_mel": (_log_mel, "the bands, then the samples of a frame, a step and a clip"),
    "integer_pixels": _SWITCH,
    "labels": (_label_name, "the name of an array, a column or a field"),
    "classes": (Path, "the path of a list of classes"),
}
