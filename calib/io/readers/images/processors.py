"""Read a Hugging Face preprocessor_config.json as the options that it stands for."""

import re
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

from calib.core.errors import CalibError
from calib.io.readers import files
from calib.io.readers.options import INTERPOLATIONS, DataOptions, Resize, parse_value


class Family(NamedTuple):
    """What a processor's class assumes where its file is silent."""

    square: bool | None
    """Whether a lone size is both sides, not the shorter one. None if that is not known."""
    interpolation: str
    crops: bool = False


_FAMILIES = {
    "": Family(True, "bilinear"),
    "vit": Family(True, "bilinear"),
    "segformer": Family(True, "bilinear"),
    "beit": Family(True, "bicubic"),
    "siglip": Family(False, "bicubic"),
    "deit": Family(True, "bicubic", crops=True),
    "convnext": Family(False, "bicubic"),
    "detr": Family(False, "bilinear"),
    "bit": Family(False, "bicubic", crops=True),
    "clip": Family(False, "bicubic", crops=True),
    "mobilevit": Family(False, "bicubic", crops=True),
    "mobilenetv1": Family(False, "bilinear", crops=True),
    "mobilenetv2": Family(False, "bilinear", crops=True),
}
_FOLLOWED = {"do_resize", "do_center_crop", "do_rescale", "do_normalize", "do_flip_channel_order", "do_convert_rgb"}
_HARMLESS = {"do_reduce_labels", "do_convert_annotations"}
_OTHER_STEPS = {
    *("size_divisor", "keep_aspect_ratio", "pad_size", "include_top", "rescale_offset", "crop_pct"),
    *("max_pixels", "patch_size", "image_grid_pinpoints", "data_config", "sampling_rate"),
}
_OWN_SIZES = {"levit", "yolos"}
"""These resize by rules that their files do not show."""
_BY_FLAGS = "give --resize, --crop, --scale, --mean and --std in its place, or use a loader.py:function"


def applied(options: DataOptions) -> tuple[DataOptions, list[Path]]:
    """The options with those of `--preprocessor` added, and the file that was read. Flags win over the file."""
    if options.preprocessor is None:
        return options, []
    path = options.preprocessor / "preprocessor_config.json" if options.preprocessor.is_dir() else options.preprocessor
    config = {key: value for key, value in files.config(path).items() if value is not None}
    with files.reading(path, "an image processor's settings"):
        kind = config.get("image_processor_type") or config.get("feature_extractor_type") or ""
        name = re.sub("(ImageProcessor|FeatureExtractor).*", "", kind).lower()
        family = _FAMILIES.get(name, Family(None, "bilinear"))
        _refuse_other_steps(config, name, path)
        found = _normalization(config, name, path)
        if not (options.resize or options.letterbox):
            found |= _geometry(config, name, family, path)
        method = dict(enumerate(INTERPOLATIONS)).get(config.get("resample", -1), config.get("resample"))
        found["interpolation"] = _parsed("interpolation", method or family.interpolation, path, "a resample")
    return replace(options, **found | options.given()), [path]


def _refuse_other_steps(config: dict[str, Any], name: str, path: Path) -> None:
    # DETR pads only to the largest image of a batch.
    known = _FOLLOWED | _HARMLESS | {"convnext": {"crop_pct"}, "detr": {"do_pad"}}.get(name, set())
    steps = [key for key, on in config.items() if on and key not in known and (key[:3] == "do_" or key in _OTHER_STEPS)]
    if steps or name in _OWN_SIZES:
        step = repr(steps[0]) if steps else f"{name}'s own resizing"
        raise CalibError(f"{path} asks for {step}, which is not done here: {_BY_FLAGS}")


def _normalization(config: dict[str, Any], name: str, path: Path) -> dict[str, Any]:
    found = {"scale": config.get("rescale_factor", 1 / 255) if _switch(config, "do_rescale", True) else 1}
    if _switch(config, "do_normalize", name != "mobilevit"):
        if "image_mean" not in config or "image_std" not in config:
            raise CalibError(f"{path} has no image_mean and image_std, which are never guessed: {_BY_FLAGS}")
        found |= {"mean": config["image_mean"], "std": config["image_std"]}
    parsed = {key: _parsed(key, value, path) for key, value in found.items()}
    if bgr := _switch(config, "do_flip_channel_order", name == "mobilevit"):
        # The file's swap comes after normalizing, and that of --bgr before.
        parsed |= {key: parsed[key][::-1] for key in ("mean", "std") if key in parsed}
    return parsed | {"bgr": bgr}


def _geometry(config: dict[str, Any], name: str, family: Family, path: Path) -> dict[str, Any]:
    found: dict[str, Any] = {}
    if _switch(config, "do_center_crop", family.crops):
        found["crop"] = _size(config.get("crop_size"), path)
    if not _switch(config, "do_resize", True):
        return found
    size = config.get("size")
    if isinstance(size, dict):
        size = {key: value for key, value in size.items() if value is not None}
    elif not isinstance(size, list):
        if size is None or family.square is None:
            raise CalibError(f"{path} does not say what size it resizes to: give --resize, and any --crop")
        size = size if family.square else {"shortest_edge": size, "longest_edge": config.get("max_size")}
    if not isinstance(size, dict) or "height" in size:
        return found | {"resize": Resize(_size(size, path))}
    if not size or not size.keys() <= {"shortest_edge", "longest_edge"}:
        raise CalibError(f"{path} has a size of {size}, which is not understood: give --resize")
    shortest, longest = (size.get(key) and _size(size[key], path)[0] for key in ("shortest_edge", "longest_edge"))
    if name == "convnext" and shortest:
        if shortest >= 384:
            return {"resize": Resize((shortest, shortest))}
        kept = _parsed("scale", config.get("crop_pct", 0.875), path, "a crop_pct")
        return {"resize": Resize(shortest=max(int(shortest / kept), 1)), "crop": (shortest, shortest)}
    return found | {"resize": Resize(None, shortest, longest)}


def _switch(config: dict[str, Any], key: str, default: bool) -> bool:
    if (value := config.get(key, default)) not in (True, False):
        raise ValueError(f"{key} is {value!r}, not true or false")
    return bool(value)


def _size(value: Any, path: Path) -> tuple[int, int]:
    sides = (value.get("height"), value.get("width")) if isinstance(value, dict) else value
    size: tuple[int, int] = _parsed("crop", sides, path, "a size")
    return size


def _parsed(option: str, value: Any, path: Path, what: str = "") -> Any:
    try:
        return parse_value(option, value)
    except CalibError as error:
        raise CalibError(f"{path} has {what or f'a {option}'} of {value!r}, which cannot be used") from error
