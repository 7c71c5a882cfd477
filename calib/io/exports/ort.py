"""The calibration cache of ONNX Runtime's `quantize_static`."""

import json
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from calib.core.catalog import TensorInfo
from calib.io.exports.entry import ExportEntry, ranged, within
from calib.io.kinds import starting_with
from calib.io.outputs import write_text

recognizes = starting_with(rb'\{"CLS": "TensorsData", ')


def write(path: Path, entries: Sequence[ExportEntry]) -> None:
    """Write the entries that have a range."""
    data = {
        info.name: {"CLS": "TensorData", "lowest": _array(low, info), "highest": _array(high, info)}
        for info, (low, high, _) in ranged(entries)
    }
    # ONNX Runtime only compares the label with its caller's method, which is MinMax by default.
    label = {"CLS": "CalibrationMethod", "value": "CalibrationMethod.MinMax"}
    content = {"CLS": "TensorsData", "smooth_quant": False, "calibration_method": label, "data": data}
    write_text(path, json.dumps(content, allow_nan=False))


def _array(value: float, info: TensorInfo) -> dict[str, Any]:
    # It reads no other types, and needs float16 for a float16 tensor.
    dtype = "float16" if info.element_type == "float16" else "float32"
    return {"CLS": "numpy.array", "dtype": dtype, "data": [within(dtype, value)]}
