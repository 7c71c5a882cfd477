"""Make what the user supplied fit the model's inputs, or say why it does not."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from calib.core.dataset import Feed, InputSpec
from calib.core.errors import CalibError


def conform(item: Mapping[str, Any], specs: Sequence[InputSpec], where: str) -> Feed:
    """A feed of fresh arrays from one sample. `where` names the sample in errors."""
    for spec in specs:
        if spec.required and spec.name not in item:
            raise CalibError(f"{where} lacks the input {spec.name!r}")
    return {spec.name: conform_value(item[spec.name], spec, where) for spec in specs if spec.name in item}


def conform_value(value: Any, spec: InputSpec, where: str) -> Any:
    """A fresh, C-contiguous value for one input."""
    if spec.kind == "map" or value is None:
        return value
    if spec.kind == "sequence":
        return [np.array(element, spec.dtype, order="C") for element in value]
    array = np.array(value, spec.dtype, order="C")
    if spec.shape is None:
        return array
    array = array[None] if array.ndim == len(spec.shape) - 1 else array
    sizes = zip(array.shape, spec.shape, strict=False)
    if array.ndim != len(spec.shape) or any(isinstance(wanted, int) and size != wanted for size, wanted in sizes):
        raise CalibError(f"{where}: input {spec.name!r} has shape {array.shape}, not {spec.shape}; check the layout")
    return array
