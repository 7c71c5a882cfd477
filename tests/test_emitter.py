"""Given the same ranges, calib's emitter and ONNX Runtime's quantizer write the same integers."""

import numpy as np
import onnx
import pytest
import quantizer
from cases import build, feeds, rand
from onnxruntime.quantization import QuantType
from quant_cases import w
from quantized import WEIGHTED

import calib

MODELS = {
    "convolutions": (
        """g (float[2,4,8,8] x) => (float[2,6,4,4] y) {
        c = Conv(x, k, b) r = Relu(c) d = Conv <group = 2> (r, u, e) y = Conv(d, v, f) }""",
        (2, 4, 8, 8),
        {"k": w(8, 4, 3, 3), "b": w(8), "u": w(4, 4, 3, 3), "e": w(4), "v": w(6, 4, 1, 1), "f": w(6)},
    ),
    "transposed": (
        "g (float[2,4,8,8] x) => (float[2,6,10,10] y) { y = ConvTranspose(x, k, b) }",
        (2, 4, 8, 8),
        {"k": w(4, 6, 3, 3), "b": w(6)},
    ),
    "gemm": (
        "g (float[8,16] x) => (float[8,6] y) { h = Gemm <transB = 1> (x, k, b) t = Tanh(h) y = Gemm(t, u, e) }",
        (8, 16),
        {"k": w(12, 16), "b": w(12), "u": w(12, 6), "e": w(6)},
    ),
    "matmul": (
        "g (float[2,8,16] x) => (float[2,8,6] y) { h = MatMul(x, k) t = Tanh(h) y = MatMul(t, u) }",
        (2, 8, 16),
        {"k": w(16, 12), "u": w(12, 6)},
    ),
}


def operands(path):
    """For each operand of each layer, in order: its integers if it is a constant, its scale, and its zero point."""
    stored, every = quantizer.weights(path), onnx.load(path).graph.node
    sources = {node.output[0]: node.input for node in every if node.op_type == "DequantizeLinear"}
    read = [name for node in every if node.op_type in WEIGHTED for name in node.input]
    return [[stored.get(each) for each in sources[name]] for name in read]


@pytest.mark.parametrize(("target", "kind"), [("x86-vnni", "QUInt8"), ("x86", "QUInt8"), ("arm", "QInt8")])
@pytest.mark.parametrize("name", MODELS)
def test_against_onnx_runtimes_quantizer(save, tmp_path, name, target, kind):
    text, shape, weights = MODELS[name]
    path, samples, ours = save(build(text, **weights)), feeds(rand(*shape, n=8)), tmp_path / "ours.onnx"
    stats, plain = calib.record(path, samples), ["smoothing", "precision", "bias_correction", "error_diffusion"]
    calib.quantize(path, stats, ours, target=target, activations=kind[1:].lower(), method="minmax", skip=plain)
    calib.export(stats, "ort", tmp_path / "cache.json")
    theirs = quantizer.quantize(
        path,
        tmp_path / "cache.json",
        per_channel=True,
        reduce_range=target == "x86",
        activation_type=QuantType[kind],
        op_types_to_quantize=list(WEIGHTED),
        extra_options={"OpTypesToExcludeOutputQuantization": list(WEIGHTED)},
    )
    for actual, wanted in zip(operands(ours), operands(theirs), strict=True):
        if wanted[0] is not None:
            assert actual[0].dtype == wanted[0].dtype
            np.testing.assert_array_equal(actual[0], wanted[0])
        np.testing.assert_allclose(actual[1], wanted[1], rtol=1e-6)
        np.testing.assert_array_equal(actual[2], wanted[2])
    np.testing.assert_allclose(quantizer.run(ours, samples), quantizer.run(theirs, samples), atol=1e-5)
