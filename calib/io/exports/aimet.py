"""The encodings of AIMET and Qualcomm's tools, for activations."""

import json
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from calib.core.errors import CalibError
from calib.core.ranges import RangeChoice
from calib.io.exports.entry import ExportEntry, ranged
from calib.io.kinds import starting_with
from calib.io.outputs import write_text

recognizes = starting_with(rb'\{\n "version": "[\d.]+",\n "(activation_)?encodings": ')


class _Encoding(NamedTuple):
    name: str
    bits: int
    symmetric: bool
    scale: float
    offset: int
    """The lowest level, in steps from zero."""


def _by_name(encodings: list[_Encoding]) -> dict[str, Any]:
    activations = {
        name: [
            {
                "bitwidth": bits,
                "dtype": "int",
                "is_symmetric": str(symmetric),
                "min": offset * scale,
                "max": (offset + 2**bits - 1) * scale,
                "scale": scale,
                "offset": offset,
            }
        ]
        for name, bits, symmetric, scale, offset in encodings
    }
    return {"activation_encodings": activations, "param_encodings": {}}


def _listed(encodings: list[_Encoding]) -> dict[str, Any]:
    activations = [
        {
            "name": name,
            "bw": bits,
            "dtype": "INT",
            "enc_type": "PER_TENSOR",
            "is_sym": symmetric,
            "scale": [scale],
            "offset": [offset],
        }
        for name, bits, symmetric, scale, offset in encodings
    ]
    return {"activation_encodings": activations, "param_encodings": []}


def _as_operators(encodings: list[_Encoding]) -> dict[str, Any]:
    operators = [
        {
            "name": name,
            "output_dtype": f"int{bits}" if symmetric else f"uint{bits}",
            "y_scale": scale,
            "y_zero_point": 0 if symmetric else -offset,
        }
        for name, bits, symmetric, scale, offset in encodings
    ]
    return {"encodings": operators}


VERSIONS: dict[str, Callable[[list[_Encoding]], dict[str, Any]]] = {
    "0.6.1": _by_name,
    "1.0.0": _listed,
    "2.0.0": _as_operators,
}


def write(path: Path, entries: Sequence[ExportEntry], version: str = "1.0.0") -> None:
    """Write the entries that have a range."""
    if version not in VERSIONS:
        raise CalibError(f"AIMET's encodings have no version {version!r}; choose from {', '.join(VERSIONS)}")
    content = VERSIONS[version]([_encode(info.name, choice) for info, choice in ranged(entries)])
    write_text(path, json.dumps({"version": version, **content}, indent=1, allow_nan=False))


def _encode(name: str, choice: RangeChoice) -> _Encoding:
    low, high, grid = choice
    scale, below = grid.encode(low, high)
    # Its symmetric grid has one more level below zero than above.
    return _Encoding(name, int(grid.bits), bool(grid.symmetric), scale, -below - bool(grid.symmetric))
