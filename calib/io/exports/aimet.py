"""The encodings of AIMET and Qualcomm's tools."""

import json
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

from calib.core.errors import CalibError
from calib.core.ranges import RangeChoice
from calib.io.exports.entry import ExportEntry, ranged
from calib.io.kinds import starting_with
from calib.io.outputs import write_text

recognizes = starting_with(rb'\{\n "version": "[\d.]+",\n "(activation_)?encodings": ')


class AimetEncoding(NamedTuple):
    """One tensor's, with a scale for all of it or for each channel along `axis`."""

    name: str
    bits: int
    symmetric: bool
    scales: list[float]
    offsets: list[int]
    """The lowest level, in steps from zero."""
    axis: int | None = None


def _by_name(encoding: AimetEncoding) -> list[dict[str, Any]]:
    return [
        {
            "bitwidth": encoding.bits,
            "dtype": "int",
            "is_symmetric": str(encoding.symmetric),
            "min": offset * scale,
            "max": (offset + 2**encoding.bits - 1) * scale,
            "scale": scale,
            "offset": offset,
        }
        for scale, offset in zip(encoding.scales, encoding.offsets, strict=True)
    ]


def _listed(encoding: AimetEncoding) -> dict[str, Any]:
    return {
        "name": encoding.name,
        "bw": encoding.bits,
        "dtype": "INT",
        "enc_type": "PER_TENSOR" if encoding.axis is None else "PER_CHANNEL",
        "is_sym": encoding.symmetric,
        "scale": encoding.scales,
        "offset": encoding.offsets,
    }


def _as_operator(encoding: AimetEncoding) -> dict[str, Any]:
    name, bits, symmetric, scales, offsets, axis = encoding
    zero_points = [0 if symmetric else -offset for offset in offsets]
    whole = {"y_scale": scales[0], "y_zero_point": zero_points[0]}
    numbers = whole if axis is None else {"y_scale": scales, "y_zero_point": zero_points, "axis": axis}
    return {"name": name, "output_dtype": f"int{bits}" if symmetric else f"uint{bits}", **numbers}


VERSIONS = ("0.6.1", "1.0.0", "2.0.0")
USUAL_VERSION = "1.0.0"


def check_version(version: str) -> None:
    """Refuse one that is unknown."""
    if version not in VERSIONS:
        raise CalibError(f"AIMET's encodings have no version {version!r}; choose from {', '.join(VERSIONS)}")


def write(path: Path, entries: Sequence[ExportEntry], version: str = USUAL_VERSION) -> None:
    """Write the entries that have a range."""
    write_encodings(path, [_encode(info.name, choice) for info, choice in ranged(entries)], [], version)


def write_encodings(
    path: Path, activations: Sequence[AimetEncoding], parameters: Sequence[AimetEncoding], version: str
) -> None:
    """`parameters` are the weights'."""
    check_version(version)
    parts = {"activation_encodings": activations, "param_encodings": parameters}
    content: dict[str, Any]
    if version == "0.6.1":
        content = {key: {each.name: _by_name(each) for each in part} for key, part in parts.items()}
    elif version == "1.0.0":
        content = {key: list(map(_listed, part)) for key, part in parts.items()}
    else:
        content = {"encodings": list(map(_as_operator, (*activations, *parameters)))}
    write_text(path, json.dumps({"version": version, **content}, indent=1, allow_nan=False))


def _encode(name: str, choice: RangeChoice) -> AimetEncoding:
    low, high, grid = choice
    scale, below = grid.encode(low, high)
    # Its symmetric grid has one more level below zero than above.
    return AimetEncoding(name, int(grid.bits), bool(grid.symmetric), [scale], [-below - bool(grid.symmetric)])
