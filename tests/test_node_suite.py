"""ONNX's own operator tests, wherever ONNX Runtime runs them and they have float results."""

from pathlib import Path

import numpy as np
import onnx
import onnxruntime
import pytest
from onnx import numpy_helper
from onnx.backend.test.loader import load_model_tests
from oracle import assert_holds

import calib

onnxruntime.set_default_logger_severity(4)


def unpacked(value):
    if isinstance(value, onnx.TensorProto):
        return numpy_helper.to_array(value)
    return np.asarray(value) if isinstance(value, np.generic) else value


def float_arrays(value):
    arrays = value if isinstance(value, list) else [value]
    return arrays if all(isinstance(a, np.ndarray) and a.dtype.kind == "f" for a in arrays) else None


def check(case, path: Path):
    """Whether ONNX Runtime ran the case and there was something to compare."""
    names = [i.name for i in case.model.graph.input]
    feed = dict(zip(names, map(unpacked, case.data_sets[0][0]), strict=False))
    onnx.save(case.model, path)
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = 1
    try:
        results = onnxruntime.InferenceSession(path, options).run(None, feed)
    except Exception:
        return False
    expected = {io: arrays for io, result in enumerate(results) if (arrays := float_arrays(result)) is not None}
    stats = calib.record(path, [feed])
    if not any(word in case.name for word in ("bernoulli", "training_dropout", "random")):
        for io, arrays in expected.items():
            assert_holds([stats.outputs[0, 0, io]], arrays, rel=5e-3 if arrays and arrays[0].itemsize == 2 else 1e-4)
    return bool(expected)


@pytest.mark.filterwarnings("ignore::RuntimeWarning")
def test_every_node_test_that_runs(tmp_path):
    compared, failures = 0, []
    for case in load_model_tests(kind="node"):
        try:
            compared += check(case, tmp_path / "model.onnx")
        except Exception as error:
            failures.append(f"{case.name}: {error!r}"[:300])
    assert not failures, "\n".join(failures)
    assert compared > 1000
