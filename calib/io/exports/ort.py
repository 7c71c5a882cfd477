"""The calibration cache of ONNX Runtime's `quantize_static`."""

import json
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from calib.io.exports.item import Item, ranged, within, write_text


def write(path: Path, ranges: Mapping[str, tuple[float, float, str]]) -> None:
    """Write each name's low, high and element type."""
    data = {
        name: {"CLS": "TensorData", "lowest": _array(low, element_type), "highest": _array(high, element_type)}
        for name, (low, high, element_type) in ranges.items()
    }
    # ONNX Runtime only compares the label with its caller's method, which is MinMax by default.
    label = {"CLS": "CalibrationMethod", "value": "CalibrationMethod.MinMax"}
    content = {"CLS": "TensorsData", "smooth_quant": False, "calibration_method": label, "data": data}
    write_text(path, json.dumps(content, allow_nan=False))


def write_items(path: Path, items: Sequence[Item]) -> None:
    """Write the items that have a range."""
    write(path, {info.name: (choice.low, choice.high, info.element_type) for info, choice in ranged(items)})


def _array(value: float, element_type: str) -> dict[str, Any]:
    # It reads no other types, and needs float16 for a float16 tensor.
    dtype = "float16" if element_type == "float16" else "float32"
    return {"CLS": "numpy.array", "dtype": dtype, "data": [within(dtype, value)]}
