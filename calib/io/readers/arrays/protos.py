"""ONNX's test data: a folder for each sample, with a serialized value for each input."""

import re
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import onnx
from onnx import numpy_helper

from calib.core.dataset import Feed, InputSpec
from calib.core.errors import CalibError
from calib.io.readers import files
from calib.io.readers.fitting import Fitter

INPUT = re.compile(r"input_(\d+)\.pb", re.IGNORECASE)


def load(paths: Sequence[Path], fitter: Fitter, where: str) -> Feed:
    """One sample from its `input_*.pb`, in order. Tensors go by their names if those are the inputs'."""
    if all(spec.kind == "tensor" for spec in fitter.specs):
        named = [_tensor(path) for path in paths]
        known = {spec.name for spec in fitter.specs} | set(fitter.options.rename or ())
        if known.intersection(name for name, _ in named) and len(dict(named)) == len(named):
            return fitter.fit_item(dict(named), where)
        specs, values = fitter.by_position(len(paths), where), [array for _, array in named]
    else:
        specs = fitter.by_position(len(paths), where)
        values = [read(path, spec) for path, spec in zip(paths, specs, strict=True)]
    return fitter.fit({spec.name: value for spec, value in zip(specs, values, strict=True)}, where)


def read(path: Path, spec: InputSpec) -> Any:
    """The value in one file, which does not say what kind it is."""
    if spec.kind == "tensor":
        return _tensor(path)[1]
    content = files.content(path)
    with files.reading(path, f"an ONNX {spec.kind}"):
        if spec.kind == "map":
            return numpy_helper.to_dict(onnx.MapProto.FromString(content))
        return numpy_helper.to_list(onnx.SequenceProto.FromString(content))


def _tensor(path: Path) -> tuple[str, Any]:
    content = files.content(path)
    with files.reading(path, "an ONNX tensor"):
        tensor = onnx.TensorProto.FromString(content)
        if tensor.data_location == onnx.TensorProto.EXTERNAL:
            raise CalibError(f"{path} keeps its values in another file: save the tensor whole")
        return tensor.name, numpy_helper.to_array(tensor)
