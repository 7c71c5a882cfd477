"""Model files as `quantize` leaves them, for the tests of what an output replaces."""

import tempfile
from pathlib import Path

import numpy as np
import onnx
from cases import build


def model_files(name, weight=1, apart=False, producer="calib", **metadata):
    """{file name: content} of a model, and of its weights if they are `apart`."""
    model = build("g (float[1,8] x) => (float[1,8] y) { y = MatMul(x, w) }", w=np.full((8, 8), weight, np.float32))
    model.producer_name, model.doc_string = producer, f"version {weight}"
    onnx.helper.set_model_props(model, metadata)
    with tempfile.TemporaryDirectory() as folder:
        onnx.save(model, Path(folder, name), save_as_external_data=apart, location=f"{name}.data", size_threshold=0)
        return contents(Path(folder))


def contents(folder):
    """{relative path: content} of everything in a folder. An empty subfolder has the content None."""
    leaves = (path for path in folder.rglob("*") if path.is_file() or not any(path.iterdir()))
    return {str(path.relative_to(folder)): path.read_bytes() if path.is_file() else None for path in leaves}


def fill(folder, files):
    for name, content in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_bytes(content)
