"""TensorRT's calibration cache, which NVIDIA ModelOpt also reads."""

import re
import struct
from collections.abc import Sequence
from pathlib import Path

from calib.core.errors import CalibError
from calib.io.exports.entry import ExportEntry, ranged
from calib.io.kinds import starting_with
from calib.io.outputs import write_text

recognizes = starting_with(rb"TRT-\d+-EntropyCalibration2\n")


def write(path: Path, entries: Sequence[ExportEntry], version: str = "8.2.5") -> None:
    """Write each scale as the hexadecimal digits of a float32. The grids must be symmetric, of 8 bits."""
    lines = [f"TRT-{_version_number(version)}-EntropyCalibration2"]
    for info, (low, high, grid) in ranged(entries):
        if "\n" in info.name or "\r" in info.name:
            raise CalibError(f"a TensorRT cache has a line for each tensor, so it cannot hold the name {info.name!r}")
        scale, _ = grid.encode(low, high)
        lines.append(f"{info.name}: {struct.pack('>f', scale).hex()}")
    write_text(path, "\n".join(lines) + "\n")


def _version_number(version: str) -> int:
    """As TensorRT spells it in a header: 8.6.1 is 8601, and 10.3.0 is 100300."""
    if re.fullmatch(r"[1-9]\d{3,5}", version):
        return int(version)
    # Packages add a build number or a suffix, as in 10.3.0.26 and 8.6.1.post1.
    match = re.fullmatch(r"([1-9]\d?)(?:\.(\d\d?)(?:\.(\d\d?)(?:\.\w+)*)?)?", version)
    if not match:
        raise CalibError(f"a TensorRT version looks like 8.6.1 or 10.3.0, not {version!r}")
    major, minor, patch = map(int, match.groups("0"))
    return major * (1000 if major < 10 else 10_000) + minor * 100 + patch
