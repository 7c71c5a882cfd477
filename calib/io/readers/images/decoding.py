"""Decode an image, and bring it to the model's size, channels and normalization."""

import math
import re
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np
from numpy.typing import NDArray

from calib.core.conform import conform, describe, is_float
from calib.core.dataset import Feed, InputSpec
from calib.core.errors import CalibError, needs_extra
from calib.io.readers import files, limits
from calib.io.readers.fitting import Fitter
from calib.io.readers.images import geometry, pixels, processors
from calib.io.readers.options import INTERPOLATIONS

if TYPE_CHECKING:
    from PIL.Image import Image

SUFFIXES = frozenset(
    {".jpg", ".jpeg", ".jpe", ".jfif", ".png", ".bmp", ".gif", ".tif", ".tiff", ".webp", ".avif", ".heic", ".jp2"}
    | {".ppm", ".pgm", ".pbm", ".pnm"}
)
# Pillow goes by content, and would hand PostScript under any name to an interpreter.
_FORMATS = ("JPEG", "PNG", "BMP", "GIF", "TIFF", "WEBP", "AVIF", "HEIF", "JPEG2000", "PPM")
_MODES = {1: "L", 3: "RGB", 4: "RGBA"}
_LETTERBOX_GREY = 114
_CHOICES = """
  --preprocessor preprocessor_config.json                            a Hugging Face model
  --scale 1/255 --mean 0.485,0.456,0.406 --std 0.229,0.224,0.225     ImageNet, as in torchvision and timm
  --scale 1/255 --mean 0.5 --std 0.5                                 -1 to 1, as in Inception and ViT
  --scale 1/255                                                      0 to 1, as in YOLO
  --scale 1                                                          0 to 255, if the model normalizes them itself"""


class ImageDecoder:
    """Checks the options against the model once, then loads images on any thread."""

    def __init__(self, fitter: Fitter) -> None:
        with needs_extra("images"):
            from PIL import Image
        Image.init()
        self._formats = [name for name in _FORMATS if name in Image.OPEN]
        self.options, self.files = processors.applied(fitter.options)
        self._spec = fitter.sole("an image")
        spec = next(spec for spec in fitter.model_specs if spec.name == self._spec.name)
        self._layout, self._channels, self._sides = _form(spec, self.options.layout)
        if is_float(spec.dtype) and not pixels.normalizes(self.options):
            raise CalibError(
                f"the input {describe(spec)} takes floats, and images do not say how their pixels were normalized "
                f"in training. Give what the model expects; the usual choices are:{_CHOICES}"
            )
        if self.options.letterbox and self.options.crop:
            raise CalibError("--letterbox keeps the whole image, so it cannot be used with a crop")

    def load(self, path: Path) -> Feed:
        """One image as a batch of one."""
        array = self._framed(self._decode(path), path)
        array = array.reshape(*array.shape[:2], -1)
        array, axis = (array, -1) if self._layout == "nhwc" else (array.transpose(2, 0, 1), -3)
        array = pixels.normalize(array, axis, self.options, str(path))
        rank = len(self._spec.shape or range(4))
        return conform({self._spec.name: array[(None,) * (rank - 3)]}, [self._spec], str(path))

    def _decode(self, path: Path) -> "Image":
        from PIL import Image, ImageOps, UnidentifiedImageError

        files.check(path)
        with files.reading(path, "an image that Pillow reads"), path.open("rb") as file:
            try:
                image: Image.Image = Image.open(file, formats=self._formats)
            except Image.DecompressionBombError as error:
                raise CalibError(f"{path} is past the limit of {limits.PIXELS:,} pixels") from error
            except UnidentifiedImageError as error:
                raise ValueError("its format is not known") from error
            limits.check(str(path), image.width * image.height, limits.PIXELS, "pixels")
            # Pillow says only here, before loading, that it will drop the low bytes of colour.
            is_deep = any(re.search(r";16|\b65535\b", str(tile[3])) for tile in getattr(image, "tile", ()))
            image.load()
            ImageOps.exif_transpose(image, in_place=True)
            if image.mode[0] in "IF":
                image = Image.fromarray(_eight_bits(image, path, self.options.bit_depth))
            elif is_deep:
                _check_deep_colour(image, path, self.options.bit_depth)
            if image.has_transparency_data:
                image = image.convert("RGBA")
                if self._channels != 4:
                    # The colours under clear pixels are arbitrary, and often as black as the drawing on them.
                    image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image)
            return image if image.mode == _MODES[self._channels] else image.convert(_MODES[self._channels])

    def _framed(self, image: "Image", path: Path) -> NDArray[np.uint8]:
        from PIL import Image

        options = self.options
        (height, width), frame = geometry.sizes((image.height, image.width), self._sides, options)
        if any(fixed not in (None, side) for fixed, side in zip(self._sides, frame, strict=True)):
            wanted = "x".join(str(fixed or side) for fixed, side in zip(self._sides, frame, strict=True))
            raise CalibError(
                f"{path} comes to {frame[0]}x{frame[1]} pixels, but the input {self._spec.name!r} takes {wanted}. "
                f"Give --crop {wanted} to keep the centre, --resize {wanted} to stretch it, or --letterbox to pad it"
            )
        limits.check(f"{path}, once resized,", max(height * width, frame[0] * frame[1]), limits.PIXELS, "pixels")
        image = image.resize((width, height), INTERPOLATIONS.index(options.interpolation or "bilinear"))
        offset = round if options.round_crop else math.floor
        top, left = offset((height - frame[0]) / 2), offset((width - frame[1]) / 2)
        if options.letterbox:
            boxed = Image.new("L", frame[::-1], _LETTERBOX_GREY).convert(image.mode)
            boxed.paste(image, ((frame[1] - width) // 2, (frame[0] - height) // 2))
            return np.asarray(boxed)
        return np.asarray(image.crop((left, top, left + frame[1], top + frame[0])))


def _form(spec: InputSpec, given: str | None) -> tuple[str, int, geometry.Sides]:
    """An input's layout, channels and fixed sides."""
    dims = [dim if isinstance(dim, int) else None for dim in spec.shape or (None,) * 4][-3:]
    layout = pixels.model_layout(spec) or given
    if spec.kind == "tensor" and len(dims) == 3 and spec.dtype != object:
        if len(spec.shape or ()) == 3 and {dims[0], dims[2]}.isdisjoint(pixels.CHANNELS):
            return "nchw", 1, (dims[1], dims[2])
        if not layout:
            raise CalibError(f"the input {describe(spec)} does not show where its channels are: give --layout")
        channels = dims.pop(0 if layout == "nchw" else 2) or 3
        if channels in _MODES:
            return layout, channels, (dims[0], dims[1])
    raise CalibError(f"the data is images, but the input {describe(spec)} is no image of 1, 3 or 4 channels")


def _eight_bits(image: "Image", path: Path, depth: int | None) -> NDArray[np.uint8]:
    """The top 8 of the `depth` bits that 16-bit grey uses. Pillow would clip it at 255."""
    wide = np.asarray(image)
    # Pillow widens a 16-bit PGM to 32 bits.
    if not (image.mode.startswith("I;16") or (image.mode, image.format) == ("I", "PPM")):
        raise CalibError(f"{path} has {wide.dtype.name} pixels, whose full scale is not known: save them as .npy")
    top = int(wide.max())
    if depth is None and 0 < top < 256:
        raise CalibError(
            f"{path} has 16-bit pixels, but none above {top}, so it would be black. "
            "Give --bit-depth 8 if 255 is white, or --bit-depth 16 if the picture is that dark"
        )
    if depth and top >> depth:
        raise CalibError(f"{path} has a pixel of {top:,}, which is too large for --bit-depth {depth}")
    grey: NDArray[np.uint8] = (wide >> ((depth or 16) - 8)).astype(np.uint8)
    if "transparency" in image.info:
        return np.dstack([grey, (wide != image.info["transparency"]) * np.uint8(255)])
    return grey


def _check_deep_colour(image: "Image", path: Path, depth: int | None) -> None:
    """Of 16-bit colour, Pillow gives only the high bytes, which are right only if all 16 bits are used."""
    # Some formats round where others cut, so a value under 256 may come as 1.
    if depth != 16 and (depth or np.asarray(image.convert("RGB")).max() <= 1):
        raise CalibError(
            f"{path} has 16-bit colour, of which only the top 8 bits can be read, and it does not seem to use them. "
            "Save it with 8 bits, or give --bit-depth 16 if the picture is that dark"
        )
