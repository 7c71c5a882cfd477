"""The files of settings that are saved beside a model, as by Hugging Face and timm."""

from pathlib import Path
from typing import Any

from calib.core.errors import CalibError
from calib.io.readers import files
from calib.io.readers.options import parse_value
from calib.io.readers.source import DataKind

_SECTIONS = {"images": ("image_processor",), "sound": ("feature_extractor", "audio_processor")}
"""Where transformers 5 nests each kind's settings in a processor_config.json."""


def preprocessor_in(folder: Path, kind: DataKind) -> Path | None:
    """The file in a model's folder that says how images or sound are prepared, if there is one."""
    nested, flat, timm = (folder / f"{name}config.json" for name in ("processor_", "preprocessor_", ""))
    if nested.is_file() and not files.config(nested).keys().isdisjoint(_SECTIONS[kind]):
        return nested
    if flat.is_file():
        return flat
    return timm if kind == "images" and timm.is_file() and "pretrained_cfg" in files.config(timm) else None


def preprocessor(path: Path, kind: DataKind) -> tuple[Path, dict[str, Any]]:
    """The file that --preprocessor means, and its settings for one kind of data, without those that are null."""
    if path.is_dir():
        path = preprocessor_in(path, kind) or path / "preprocessor_config.json"
    config = files.config(path)
    config = next((config[key] for key in _SECTIONS[kind] if isinstance(config.get(key), dict)), config)
    return path, {key: value for key, value in config.items() if value is not None}


def switch(config: dict[str, Any], key: str, default: bool) -> bool:
    """A setting that is true or false. Call it within `files.reading`, which names the file in the error."""
    if (value := config.get(key, default)) not in (True, False):
        raise ValueError(f"{key} is {value!r}, not true or false")
    return bool(value)


def parsed(option: str, value: Any, path: Path, what: str = "") -> Any:
    """A file's value as that of an option. `what` names it in the error."""
    try:
        return parse_value(option, value)
    except CalibError as error:
        raise CalibError(f"{path} has {what or f'a {option}'} of {value!r}, which cannot be used") from error
