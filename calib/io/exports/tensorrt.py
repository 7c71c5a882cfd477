"""TensorRT's calibration cache, which NVIDIA ModelOpt also reads."""

import struct
from collections.abc import Sequence
from pathlib import Path

from calib.core.errors import CalibError
from calib.io.exports.item import Item, ranged, write_text

HEADER = "TRT-8205-EntropyCalibration2"


def write(path: Path, items: Sequence[Item]) -> None:
    """Write each scale as the hexadecimal digits of a float32. The grids must be symmetric, of 8 bits."""
    lines = [HEADER]
    for info, (low, high, grid) in ranged(items):
        if "\n" in info.name or "\r" in info.name:
            raise CalibError(f"a TensorRT cache has a line for each tensor, so it cannot hold the name {info.name!r}")
        scale, _ = grid.encode(low, high)
        lines.append(f"{info.name}: {struct.pack('>f', scale).hex()}")
    write_text(path, "\n".join(lines) + "\n")
