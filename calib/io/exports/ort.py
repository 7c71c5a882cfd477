"""The calibration cache of ONNX Runtime's `quantize_static`."""

import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np

from calib.io.atomic import replacing


def write(path: Path, ranges: Mapping[str, tuple[float, float, str]]) -> None:
    """Write each name's low, high and element type."""
    data = {
        name: {"CLS": "TensorData", "lowest": _array(low, element_type), "highest": _array(high, element_type)}
        for name, (low, high, element_type) in ranges.items()
    }
    # ONNX Runtime only compares the label with its caller's method, which is MinMax by default.
    label = {"CLS": "CalibrationMethod", "value": "CalibrationMethod.MinMax"}
    content = {"CLS": "TensorsData", "smooth_quant": False, "calibration_method": label, "data": data}
    with replacing(path) as temporary:
        temporary.write_text(json.dumps(content, allow_nan=False))


def _array(value: float, element_type: str) -> dict[str, Any]:
    # It reads no other types, and needs float16 for a float16 tensor.
    dtype = "float16" if element_type == "float16" else "float32"
    largest = float(np.finfo(dtype).max)
    return {"CLS": "numpy.array", "dtype": dtype, "data": [min(max(value, -largest), largest)]}
