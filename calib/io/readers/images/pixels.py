"""Normalize pixels, whether they came from an image or from an array."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from calib.core.dataset import InputSpec
from calib.core.errors import CalibError
from calib.io.readers.options import DataOptions

CHANNELS = (1, 3, 4)


def model_layout(spec: InputSpec) -> str | None:
    """Where an input's shape puts the channels; None if it does not tell."""
    if spec.shape is None or len(spec.shape) < 3:
        return None
    first, last = spec.shape[-3], spec.shape[-1]
    for usual in ((3,), CHANNELS):
        if (first in usual) != (last in usual):
            return "nchw" if first in usual else "nhwc"
    if isinstance(first, int) != isinstance(last, int):
        # The two sides are alike, both fixed or both open.
        return "nchw" if isinstance(last, int) == isinstance(spec.shape[-2], int) else "nhwc"
    return None


def normalizes(options: DataOptions) -> bool:
    """Whether a normalization was given."""
    return (options.scale, options.mean, options.std) != (None, None, None)


def normalize(pixels: NDArray[Any], axis: int, options: DataOptions, where: str) -> NDArray[Any]:
    """(pixels * scale - mean) / std, after any swap to BGR. `axis`, which is negative, holds the channels."""
    channels = pixels.shape[axis] if pixels.ndim >= -axis else 1
    if options.bgr and channels >= 3:
        pixels = pixels.take([2, 1, 0, *range(3, channels)], axis)
    if not normalizes(options):
        return pixels
    if pixels.dtype.kind in "iu":
        _check_scale(options)
    result = pixels.astype(np.float32, order="C")
    result *= np.float32(options.scale or 1)
    for name, values, apply in (("--mean", options.mean, np.subtract), ("--std", options.std, np.divide)):
        if values and len(set(values)) == 1:
            apply(result, np.float32(values[0]), result)
        elif values and len(values) == channels:
            apply(result, np.array(values, np.float32).reshape(-1, *[1] * (-axis - 1)), result)
        elif values:
            raise CalibError(f"{where}: {name} has {len(values)} values, but the data has {channels} channel(s)")
    return result


def _check_scale(options: DataOptions) -> None:
    if options.scale is None and max(map(abs, (*(options.mean or ()), *(options.std or ())))) <= 1:
        raise CalibError(
            "--mean and --std suit pixels from 0 to 1, but these are whole numbers: "
            "add --scale 1/255, or --scale 1 to leave them unscaled"
        )
    if options.scale in (127.5, 128, 255, 256):
        raise CalibError(f"--scale multiplies the pixels: to divide them, give --scale 1/{options.scale:g}")
