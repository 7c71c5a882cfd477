"""Read the settings of a Hugging Face image processor, or of timm, as the options that they stand for."""

import re
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

from calib.core.errors import CalibError
from calib.io.readers import files, settings
from calib.io.readers.options import INTERPOLATIONS, DataOptions, Resize


class ProcessorFamily(NamedTuple):
    """What a processor's class assumes where its file is silent."""

    square: bool
    """Whether a lone size is both sides, not the shorter one."""
    interpolation: str
    crops: bool = False
    normalizes: bool = True
    own_keys: frozenset[str] = frozenset()
    """Settings that are followed, or are harmless, for this class alone."""


# DETR pads only to the largest image of a batch.
_DETR = ProcessorFamily(False, "bilinear", own_keys=frozenset({"do_pad"}))
_FAMILIES = {
    "": ProcessorFamily(True, "bilinear"),
    "vit": ProcessorFamily(True, "bilinear"),
    "segformer": ProcessorFamily(True, "bilinear"),
    "beit": ProcessorFamily(True, "bicubic"),
    "siglip": ProcessorFamily(False, "bicubic"),
    "deit": ProcessorFamily(True, "bicubic", crops=True),
    "blip": ProcessorFamily(True, "bicubic"),
    "convnext": ProcessorFamily(False, "bicubic", own_keys=frozenset({"crop_pct"})),
    "detr": _DETR,
    "conditionaldetr": _DETR,
    "deformabledetr": _DETR,
    "rtdetr": ProcessorFamily(False, "bilinear", normalizes=False),
    "chineseclip": ProcessorFamily(False, "bicubic", crops=True),
    "bit": ProcessorFamily(False, "bicubic", crops=True),
    "clip": ProcessorFamily(False, "bicubic", crops=True),
    "mobilevit": ProcessorFamily(False, "bicubic", crops=True, normalizes=False),
    "mobilenetv1": ProcessorFamily(False, "bilinear", crops=True),
    "mobilenetv2": ProcessorFamily(False, "bilinear", crops=True),
}
_FOLLOWED = {"do_resize", "do_center_crop", "do_rescale", "do_normalize", "do_flip_channel_order", "do_convert_rgb"}
_HARMLESS = {"do_reduce_labels", "do_convert_annotations"}
_OTHER_STEPS = {
    *("size_divisor", "keep_aspect_ratio", "pad_size", "include_top", "rescale_offset", "crop_pct"),
    *("max_pixels", "patch_size", "image_grid_pinpoints", "sampling_rate"),
}
_BY_FLAGS = "give --resize, --crop, --scale, --mean and --std in its place, or use a loader.py:function"


def applied(options: DataOptions) -> tuple[DataOptions, list[Path]]:
    """The options with those of `--preprocessor` added, and the file that was read. Flags win over the file."""
    if options.preprocessor is None:
        return options, []
    path, config = settings.preprocessor(options.preprocessor, "images")
    own_geometry = options.resize or options.letterbox
    with files.reading(path, "an image processor's settings"):
        if timm := config.get("pretrained_cfg") or config.get("data_config"):
            found, geometry = _from_timm(timm, path)
            return replace(options, **found | ({} if own_geometry else geometry) | options.given()), [path]
        kind = config.get("image_processor_type") or config.get("feature_extractor_type") or ""
        name = re.sub("(ImageProcessor|FeatureExtractor).*", "", kind).lower()
        if name not in _FAMILIES:
            # A class may resize, crop or pad by rules that its file does not show.
            raise CalibError(f"{path} is for {kind}, whose steps are not known here: {_BY_FLAGS}")
        family = _FAMILIES[name]
        _refuse_other_steps(config, name, path)
        found = _normalization(config, name, path)
        if not own_geometry:
            found |= _geometry(config, name, family, path)
        method = dict(enumerate(INTERPOLATIONS)).get(config.get("resample", -1), config.get("resample"))
        found["interpolation"] = settings.parsed("interpolation", method or family.interpolation, path, "a resample")
    return replace(options, **found | options.given()), [path]


def _refuse_other_steps(config: dict[str, Any], name: str, path: Path) -> None:
    known = _FOLLOWED | _HARMLESS | _FAMILIES[name].own_keys
    steps = [key for key, on in config.items() if on and key not in known and (key[:3] == "do_" or key in _OTHER_STEPS)]
    if steps:
        raise CalibError(f"{path} asks for {steps[0]!r}, which is not done here: {_BY_FLAGS}")


def _normalization(config: dict[str, Any], name: str, path: Path) -> dict[str, Any]:
    found = {"scale": config.get("rescale_factor", 1 / 255) if settings.switch(config, "do_rescale", True) else 1}
    if settings.switch(config, "do_normalize", _FAMILIES[name].normalizes):
        if "image_mean" not in config or "image_std" not in config:
            raise CalibError(f"{path} has no image_mean and image_std, which are never guessed: {_BY_FLAGS}")
        found |= {"mean": config["image_mean"], "std": config["image_std"]}
    parsed = {key: settings.parsed(key, value, path) for key, value in found.items()}
    if bgr := settings.switch(config, "do_flip_channel_order", name == "mobilevit"):
        # The file's swap comes after normalizing, and that of --bgr before.
        parsed |= {key: parsed[key][::-1] for key in ("mean", "std") if key in parsed}
    return parsed | {"bgr": bgr}


def _geometry(config: dict[str, Any], name: str, family: ProcessorFamily, path: Path) -> dict[str, Any]:
    found: dict[str, Any] = {}
    if settings.switch(config, "do_center_crop", family.crops):
        found["crop"] = _size(config.get("crop_size"), path)
    if not settings.switch(config, "do_resize", True):
        return found
    size = config.get("size")
    if isinstance(size, dict):
        size = {key: value for key, value in size.items() if value is not None}
    elif not isinstance(size, list):
        if size is None:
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
        kept = settings.parsed("scale", config.get("crop_pct", 0.875), path, "a crop_pct")
        return {"resize": Resize(shortest=max(int(shortest / kept), 1)), "crop": (shortest, shortest)}
    return found | {"resize": Resize(None, shortest, longest)}


def _size(value: Any, path: Path) -> tuple[int, int]:
    sides = (value.get("height"), value.get("width")) if isinstance(value, dict) else value
    size: tuple[int, int] = settings.parsed("crop", sides, path, "a size")
    return size


def _from_timm(config: dict[str, Any], path: Path) -> tuple[dict[str, Any], dict[str, Any]]:
    """The steps for pixels, and those for the geometry, of timm's transform for evaluation."""
    if not {"input_size", "mean", "std"} <= config.keys():
        raise CalibError(f"{path} lacks timm's input_size, mean or std, which are never guessed: {_BY_FLAGS}")
    steps = {"scale": 1 / 255, "mean": config["mean"], "std": config["std"]}
    steps["interpolation"] = config.get("interpolation") or "bicubic"
    crop, mode = _size(config["input_size"][-2:], path), config.get("crop_mode") or "center"
    kept = settings.parsed("scale", config.get("crop_pct") or 0.875, path, "a crop_pct")
    height, width = (max(int(side / kept), 1) for side in crop)
    if mode != "squash" and (mode != "center" or height != width):
        raise CalibError(f"{path} asks for a {mode!r} crop of {crop[0]}x{crop[1]}, which is not done here: {_BY_FLAGS}")
    resize = Resize((height, width)) if mode == "squash" else Resize(shortest=height)
    pixels = {key: settings.parsed(key, value, path) for key, value in steps.items()}
    return pixels, {"resize": resize, "crop": crop, "round_crop": True}
