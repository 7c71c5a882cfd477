"""Every case gives a good model: by default, with integer activations, and with those and data."""

import numpy as np
import onnx
import onnxruntime as ort
import pytest
import quant_variants  # noqa: F401
from cases import F
from quant_cases import CASES, OPTIONS
from quantized import kernels

import calib

LEAST_SQNR = 20.0
LEVELS = ort.GraphOptimizationLevel.ORT_DISABLE_ALL, ort.GraphOptimizationLevel.ORT_ENABLE_ALL


def outputs(path, samples, fixed, level):
    """For each output, its array on each sample."""
    options = ort.SessionOptions()
    options.graph_optimization_level, options.intra_op_num_threads, options.log_severity_level = level, 1, 4
    session = ort.InferenceSession(path, options)
    taken = {each.name for each in session.get_inputs() + session.get_overridable_initializers()}
    fixed = {name: np.array(value, F) for name, value in fixed.items() if name in taken}

    def array(value):
        return np.array([[*row.values()] for row in value]) if isinstance(value, list) else value

    return list(zip(*(map(array, session.run(None, sample | fixed)) for sample in samples), strict=True))


def worst_sqnr(wanted, actual):
    """Over the float outputs. The signal is centred along the last axis; the noise is not, so that a bias shows."""
    worst = np.inf
    for ours, theirs in zip(wanted, actual, strict=True):
        if ours[0].dtype.kind != "f":
            continue
        assert [each.shape for each in ours] == [each.shape for each in theirs]
        assert all(np.isfinite(each).all() for each in theirs)
        signal = sum(np.square(a - a.mean(-1, float, keepdims=True) * (a.shape[-1] > 1)).sum() for a in ours)
        noise = sum(np.square(a.astype(float) - b).sum() for a, b in zip(ours, theirs, strict=True))
        worst = min(worst, 10 * np.log10(signal / noise) if noise else np.inf)
    return worst


def interface(model):
    weights = {each.name for each in model.graph.initializer}
    inputs = [each for each in model.graph.input if each.name not in weights]
    ends = [(each.name, each.type, each.doc_string) for each in (*inputs, *model.graph.output)]
    metadata = {each.key: each.value for each in model.metadata_props if not each.key.startswith("calib")}
    return ends, metadata, model.doc_string, model.graph.doc_string, model.model_version


@pytest.mark.filterwarnings("error::RuntimeWarning")
@pytest.mark.parametrize("name", CASES)
def test_case(save, tmp_path, name):
    (model, samples, unseen), options = CASES[name](), OPTIONS[name]
    source, out, fixed = save(model), tmp_path / "int8.onnx", options.get("set", {})
    wanted, stats = outputs(source, unseen, fixed, LEVELS[0]), calib.record(source, samples, set=fixed)
    assert stats.dump.sensitivity is not None  # A recording hides any exception in working that out.
    integer, figures = {} if "target" in options else {"activations": "uint8"}, {}
    for mode, more in {"default": {}, "integer": integer, "data": integer | {"data": samples}}.items():
        calib.quantize(source, stats, out, **options, **more)
        written = onnx.load(out)
        figures[mode] = min(worst_sqnr(wanted, outputs(out, unseen, fixed, level)) for level in LEVELS)
        assert interface(written) == interface(model)
        assert any(each.data_type == each.INT8 and np.prod(each.dims) >= 32 for each in written.graph.initializer), mode
        assert source.stat().st_size < 200_000 or out.stat().st_size < source.stat().st_size / 2
    assert min(figures.values()) >= LEAST_SQNR, figures


@pytest.mark.parametrize("target", ["x86", "x86-vnni", "arm"])
@pytest.mark.parametrize("name", [name for name in CASES if name.startswith("speed")])
def test_where_integers_do_not_pay_the_float_kernels_run(save, tmp_path, name, target):
    """No weight is converted on each run, and no layer loses its kernel."""
    model, samples, _ = CASES[name]()
    source, out = save(model), tmp_path / "int8.onnx"
    calib.quantize(source, calib.record(source, samples), out, target=target)
    assert kernels(out) == kernels(source)


@pytest.mark.parametrize("name", ["if_on_the_data", "scan_as_a_recurrent_layer"])
def test_16_bit_activations_inside_control_flow(save, tmp_path, name):
    model, samples, unseen = CASES[name]()
    source, out = save(model), tmp_path / "int8.onnx"
    calib.quantize(source, calib.record(source, samples), out, activations="uint16")
    assert worst_sqnr(*(outputs(path, unseen, {}, LEVELS[1]) for path in (source, out))) > 35
