"""ONNX Runtime's own operators that hold weights, as its transformer optimizer and onnxruntime-genai write them."""

import numpy as np
import onnx
import pytest
from language import sqnr
from onnx import numpy_helper, parser

import calib

WIDTH = 128
RNG = np.random.default_rng(0)


def build(path, inputs, body, **weights):
    head = '<ir_version: 8, opset_import: ["": 17, "com.microsoft": 1]>'
    model = parser.parse_model(f"{head} g ({inputs}) => (float[1, 32, {WIDTH}] y) {{ {body} }}")
    model.graph.initializer.extend(numpy_helper.from_array(np.float32(each), name) for name, each in weights.items())
    onnx.save(model, path)
    return path


def quantized(model, feeds, **options):
    """The operators of the result, and its SQNR on other samples."""
    out = model.with_name("quantized.onnx")
    calib.quantize(model, calib.record(model, feeds[:12]), out, **options)
    assert out.stat().st_size < 0.4 * model.stat().st_size
    return [node.op_type for node in onnx.load(out).graph.node], sqnr(model, out, feeds[12:])


@pytest.mark.parametrize(
    ("rest", "options", "operator"),
    [
        ("(x, w, b, mask)", {}, "QAttention"),
        ("(x, w, b)", {"activations": "int8"}, "QAttention"),
        ("(x, w, b, mask)", {"activations": "float"}, "Attention"),
        ('(x, w, b, mask, "", added)', {}, "Attention"),
    ],
)
def test_attention_gets_its_integer_kernel_where_that_applies(tmp_path, rest, options, operator):
    weights = {"w": RNG.normal(size=(WIDTH, 3 * WIDTH)) / 16, "b": RNG.normal(size=3 * WIDTH) / 8}
    inputs = f"float[1, 32, {WIDTH}] x, int32[1, 32] mask, float[1, 4, 32, 32] added"
    model = build(tmp_path / "float.onnx", inputs, f"y = com.microsoft.Attention<num_heads = 4>{rest}", **weights)
    others = {"mask": np.int32([np.arange(32) < 20]), "added": np.zeros((1, 4, 32, 32), np.float32)}
    feeds = [{"x": np.float32(RNG.normal(0.5, size=(1, 32, WIDTH)))} | others for _ in range(16)]
    operators, decibels = quantized(model, feeds, target="x86", **{"activations": "uint8"} | options)
    assert operator in operators
    assert decibels > 28


def test_the_tables_of_a_fused_embedding_are_stored_in_8_bits(tmp_path):
    weights = {"words": RNG.normal(size=(300, WIDTH)), "places": RNG.normal(size=(32, WIDTH))}
    body = 'y, n = com.microsoft.EmbedLayerNormalization(ids, "", words, places, "", gamma, beta)'
    model = build(tmp_path / "float.onnx", "int32[1, 32] ids", body, **weights, gamma=[1] * WIDTH, beta=[0] * WIDTH)
    feeds = [{"ids": RNG.integers(300, size=(1, 32), dtype=np.int32)} for _ in range(16)]
    assert quantized(model, feeds)[1] > 38


@pytest.mark.parametrize(("kind", "rest"), [("SkipSimplified", "gamma, bias"), ("Skip", "gamma, beta, bias")])
def test_a_channel_scale_is_folded_into_a_skip_normalization(tmp_path, kind, rest):
    vectors = {"gamma": RNG.lognormal(0, 1, WIDTH), "beta": RNG.normal(size=WIDTH) / 4, "bias": RNG.normal(size=WIDTH)}
    body = f'n, "", "", sum = com.microsoft.{kind}LayerNormalization(x, x, {rest})  p = MatMul(n, w)  y = Add(p, sum)'
    model = build(
        tmp_path / "float.onnx", f"float[1, 32, {WIDTH}] x", body, w=RNG.normal(size=(WIDTH, WIDTH)), **vectors
    )
    feeds = [{"x": np.float32(RNG.normal(size=(1, 32, WIDTH)))} for _ in range(16)]
    operators, decibels = quantized(model, feeds, weights="int4", skip="scale_search")
    assert "Mul" not in operators
    assert decibels > quantized(model, feeds, weights="int4", skip="scale_search", smooth=False)[1] + 0.5
