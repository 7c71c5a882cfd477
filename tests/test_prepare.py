"""Preparing a model keeps what it computes: each rewrite against ONNX Runtime on the original."""

import numpy as np
import onnx
import onnxruntime as ort
import pytest
from cases import F, build, feeds, rand
from quant_cases import MS, between, ints, w
from quantized import nodes, sqnr

import calib
from calib.exec.graph import indexing, signature
from calib.exec.graph.load import load
from calib.exec.run.state import State
from calib.quant.emit.save import save as write
from calib.quant.graph.model import set_attributes
from calib.quant.prepare import upgrade
from calib.quant.prepare.prepared import prepare

IMAGE, MATRIX = (2, 4, 6, 7), (5, 8)
CONSTANTS = {
    "k": w(4, 4, 3, 3),
    "grouped": w(4, 2, 3, 3),
    "m": w(8, 8),
    "b": w(4),
    "g": F([0.5, 1, 2, 3]),
    "planes": F([-2, 0.5, 1, 3]).reshape(4, 1, 1),
    "columns": w(5),
    "row": w(8),
    "column": w(5, 1),
    "two": F(2),
    "pair": F([0.5, 2]),
    "up": F([1, 1, 2, 3]),
    "odd": F([1, 1, 1.5, 2.5]),
    "down": F([1, 1, 0.75, 0.6]),
    "mixed": F([1, 1, 0.75, 1.5]),
    "none": F([]),
    "sizes": ints(2, 4, 9, 5),
    "places": np.zeros((2, 4, 1, 7), np.int64),
    "updates": w(2, 4, 1, 7),
    "rois": F([[0, 0, 4, 5], [1, 1, 3, 3]]),
    "batches": ints(0, 1),
    "grid": w(2, 3, 3, 2),
    "stops": ints(1, 3),
    "cube": w(6, 7, 3),
    "heads": w(2, 7, 3),
    "last": ints(-1),
    "around": w(4, 6, 7),
    "spreads": np.abs(w(4, 6, 7)) + 1,
}
TENSORFLOW = 'mode = "{}", coordinate_transformation_mode = "tf_half_pixel_for_nn"'
OLD_FORMS = [
    (7, "y = Upsample <scales = [1.0,1.0,2.0,3.0]> (x)"),
    (7, 'y = Upsample <scales = [1.0,1.0,2.0,1.5], mode = "linear"> (x)'),
    (7, "y = BatchNormalization <spatial = 1> (x, g, b, b, g)"),
    (8, "y = MeanVarianceNormalization(x)"),
    (8, "y = MeanVarianceNormalization <across_channels = 1> (x)"),
    (9, "y = ImageScaler <scale = 0.5, bias = [1.0,2.0,3.0,4.0]> (x)"),
    (9, "y = Affine <alpha = 0.5, beta = 2.0> (x)"),
    (9, "y = ScaledTanh <alpha = 0.5, beta = 2.0> (x)"),
    (9, "y = ParametricSoftplus <alpha = 0.5, beta = 2.0> (x)"),
    (9, "y = Crop <border = [1,2,0,1]> (x)"),
    (9, "y = Crop <border = [1,2,0,0], scale = [3,4]> (x)"),
    (9, "y = DynamicSlice(x, batches, stops)"),
    (9, "y = Upsample(x, odd)"),
    (9, 'y = Upsample <mode = "linear"> (x, odd)'),
    (9, "y = Slice <starts = [1,-4], ends = [3,100], axes = [1,3]> (x)"),
    (9, "y = Slice <starts = [1], ends = [2]> (x)"),
    (9, "y, i = TopK <k = 2, axis = 2> (x)"),
    (9, "y = Scatter <axis = 2> (x, places, updates)"),
    (9, "y, mask = Dropout <ratio = 0.3> (x) "),
    (9, "d, mask = Dropout <ratio = 0.3> (x) s = Shape(mask) y = Reshape(d, s)"),
    *((10, f'y = Resize <mode = "{m}"> (x, {s})') for m in ("nearest", "linear") for s in ("odd", "down", "mixed")),
    (10, "a = Abs(x) t = ReduceMax <keepdims = 0> (a) o = Div(t, t) s = Mul(mixed, o) y = Resize(x, s)"),
    (10, "y = Clip <min = -0.5, max = 1.0> (x)"),
    (10, "y = Clip <max = 1.0> (x)"),
    (10, "y = Pad <pads = [0,0,1,2,0,0,2,1], value = 1.5> (x)"),
    (10, 'y = Pad <pads = [0,0,1,2,0,0,2,1], mode = "reflect"> (x)'),
    (10, "y = RoiAlign <output_height = 2, output_width = 2, sampling_ratio = 2> (x, rois, batches)"),
    (10, 'y = ConvTranspose <auto_pad = "SAME_UPPER", strides = [2,2]> (x, k)'),
    *(
        (11, f'y = Resize <{TENSORFLOW.format("nearest")}, nearest_mode = "{mode}"> (x, none, {sizes})')
        for mode in ("floor", "round_prefer_floor", "round_prefer_ceil", "ceil")
        for sizes in ("up", "mixed", "none, sizes")
    ),
    (11, f"y = Resize <{TENSORFLOW.format('linear')}> (x, none, up)"),
    (11, "u = Unsqueeze <axes = [0,-1]> (x) s = Squeeze <axes = [0]> (u) y = Squeeze(s)"),
    (11, "s = ReduceSum <axes = [1,-1], keepdims = 0> (x) t = ReduceSum(x) y = Add(s, t)"),
    (11, "p, y = Split <axis = 3, split = [3,4]> (x)"),
    (11, "p, y = Split <axis = 1> (x)"),
    *((11, f"y = {op} {axis} (x)") for op in ("Softmax", "LogSoftmax", "Hardmax") for axis in ("", "<axis = 3>")),
    (11, "y = Softmax <axis = -2> (x)"),
    (
        11,
        """s = Shape(x) t = Slice(s, last, last) u = Concat <axis = 0> (s, t) r = Reshape(x, u)
        y = Softmax <axis = 0> (r)""",
    ),
    (12, "y = Dropout(x)"),
    *(
        (13, f"a = Abs(x) p = Reduce{kind} <axes = [1,2]> (a) q = Reduce{kind}(p) y = Add(p, q)")
        for kind in ("L1", "L2", "LogSum", "LogSumExp", "Max", "Mean", "Min", "Prod", "SumSquare")
    ),
    *((16, f"y = GridSample {mode} (x, grid)") for mode in ("", '<mode = "bicubic">', '<mode = "nearest">')),
    (17, "u = Unsqueeze(x, last) y = DFT(u)"),
    (17, "u = Unsqueeze(x, last) y = DFT <axis = 2, onesided = 1> (u)"),
    (18, "y = GroupNormalization <num_groups = 2> (x, pair, pair)"),
    (
        11,
        """s = ReduceSum <keepdims = 0> (x) c = Greater(s, two) y = If(c) <
        then_branch = a () => (p) { p = Softmax(x) }, else_branch = e () => (q) { q = LogSoftmax(x) }>""",
    ),
    (
        11,
        """y = Scan(x) <num_scan_inputs = 1, body = e (float[4,6,7] p) => (float[4,6,7] q) { q = Softmax(p) }>""",
    ),
]


def run(path, samples):
    options = ort.SessionOptions()
    options.graph_optimization_level, options.log_severity_level = ort.GraphOptimizationLevel.ORT_DISABLE_ALL, 3
    session = ort.InferenceSession(path, options)
    return [session.run(None, feed)[0] for feed in samples]


@pytest.fixture
def prepared(save, tmp_path):
    """Prepare a model of these lines, check that it gives the same `y`, and give its operators."""

    def check(lines, shape, opset=17, raised_to=13):
        used = {name: value for name, value in CONSTANTS.items() if name in lines}
        text = f"g (float[{','.join(map(str, shape))}] x) => (float y) {{ {lines} }}"
        model = build(text, opset, 8, MS, **used)
        model.graph.output[0].type.tensor_type.ClearField("shape")
        path, out, samples = save(model), tmp_path / "prepared.onnx", feeds(rand(*shape, n=6))
        index = indexing.index(load(path))
        write(prepare(index, {}, State(signature.inputs(index), ["y"], {}, {}), raised_to).graph, out, {})
        for wanted, actual in zip(run(path, samples), run(out, samples), strict=True):
            assert wanted.shape == actual.shape
            np.testing.assert_allclose(actual, wanted, rtol=1e-4, atol=1e-5)
        written = onnx.load(out)
        assert {each.domain: each.version for each in written.opset_import}[""] == max(opset, raised_to)
        written.graph.output[0].type.tensor_type.shape.dim.extend([onnx.TensorShapeProto.Dimension()] * wanted.ndim)
        onnx.checker.check_model(written, full_check=True)
        return [node.op_type for node in nodes(written.graph)]

    return check


@pytest.mark.parametrize(("opset", "lines"), OLD_FORMS)
def test_raising_the_opset(prepared, opset, lines):
    for raised_to in (13, 21)[opset >= 13 :]:
        prepared(lines, IMAGE, opset, raised_to)


REFUSED = [
    (7, "y = BatchNormalization <spatial = 0> (x, around, around, around, spreads)"),
    (8, 'y = Scan <num_scan_inputs = 1, body = e (float[6,7] p) => (float[6,7] q) { q = Neg(p) }> ("", x)'),
]


@pytest.mark.parametrize(("opset", "lines"), REFUSED)
def test_a_form_that_later_opsets_lack_is_refused(prepared, opset, lines):
    with pytest.raises(calib.CalibError, match=r"cannot be raised.*--activations float"):
        prepared(lines, IMAGE, opset)


def test_every_rewrite_has_a_case():
    for version, rewrites in upgrade._REWRITES.items():
        for operator in rewrites:
            assert any(opset < version and f"= {operator}" in lines for opset, lines in OLD_FORMS + REFUSED), operator


def test_a_wrong_rewrite_is_caught(save, tmp_path, monkeypatch):
    model, samples, _ = between("b = Softmax(a)", 11, 6)
    path, out = save(model), tmp_path / "int8.onnx"
    monkeypatch.setitem(upgrade._REWRITES[13], "Softmax", lambda graph, node, shapes: set_attributes(node, axis=1))
    with pytest.raises(calib.CalibError, match="from 11 to 13 would change its output 'y'"):
        calib.quantize(path, calib.record(path, samples), out)
    assert not out.exists()
    calib.quantize(path, samples, out, activations="float")  # As the message advises.
    assert sqnr(path, out, samples) > 30


def test_tensors_keep_their_statistics_through_a_rewrite(save, tmp_path):
    model, samples, _ = between("b = Upsample(a, s)", 9, 4, s=F([1, 1, 2, 2]))
    result = calib.quantize(save(model), samples, tmp_path / "int8.onnx", activations="uint8")
    assert [each.mode for each in result.decisions] == ["integer", "integer"]


@pytest.mark.parametrize(
    ("opset", "attributes", "inputs"),
    [
        (17, 'activation = "Relu"', "x, k, b"),
        (17, 'activation = "Sigmoid"', "x, k"),
        (17, 'activation = "Tanh", pads = [1,1,1,1]', "x, k, b, x"),
        (17, 'activation = "Relu", pads = [1,1,1,1]', 'x, k, "", x'),
        (17, 'activation = "LeakyRelu", activation_params = [0.3]', "x, k, b"),
        (17, 'activation = "HardSigmoid", activation_params = [0.3, 0.4]', "x, k, b"),
        (17, 'activation = "Clip", activation_params = [-0.5, 1.0]', "x, k, b"),
        (10, 'activation = "Clip", activation_params = [-0.5, 1.0]', "x, k, b"),
    ],
)
def test_a_fused_convolution_is_spelled_out(prepared, opset, attributes, inputs):
    assert prepared(f"y = com.microsoft.FusedConv <{attributes}> ({inputs})", IMAGE, opset)[0] == "Conv"


@pytest.mark.parametrize(
    "lines",
    [
        'FusedGemm <activation = "Relu", transB = 1, alpha = 0.5> (x, m, row)',
        'FusedGemm <activation = "LeakyRelu", activation_alpha = 0.3> (x, m)',
        'FusedGemm <activation = "HardSigmoid", activation_alpha = 0.3, activation_beta = 0.4> (x, m, row)',
        'FusedGemm <activation = "Elu", activation_alpha = 0.7> (x, m, row)',
        'FusedGemm <activation = "Selu", activation_alpha = 1.5, activation_gamma = 1.2> (x, m, row)',
        'FusedGemm <activation = "ThresholdedRelu", activation_alpha = 0.2> (x, m, row)',
        'FusedGemm <activation = "Softplus"> (x, m, row)',
        "FusedMatMul <alpha = 0.25> (x, m)",
        "FusedMatMul <alpha = 2.0, transB = 1> (x, m)",
    ],
)
def test_a_fused_product_is_spelled_out(prepared, lines):
    assert prepared(f"y = com.microsoft.{lines}", MATRIX)[0] == "Gemm"


@pytest.mark.parametrize(
    ("lines", "shape", "left"),
    [
        ("c = Conv(x, k) y = BatchNormalization <epsilon = 0.1> (c, g, b, b, g)", IMAGE, "Conv"),
        ("c = Conv <group = 2> (x, grouped, b) s = Mul(planes, c) y = Sub(planes, s)", IMAGE, "Conv"),
        ("c = Conv(x, k, b) s = Sub(c, two) d = Div(s, planes) y = Add(d, planes)", IMAGE, "Conv"),
        ("c = ConvTranspose(x, k, b) y = BatchNormalization(c, g, b, b, g)", IMAGE, "ConvTranspose"),
        ("c = Conv(x, k) y = Div(planes, c)", IMAGE, "Conv Div"),
        ("c = Conv(x, k) y = Mul(c, c)", IMAGE, "Conv Mul"),
        ("c = Conv(x, k) y = Add(c, columns)", IMAGE, "Conv Add"),
        ("c = Conv(x, k) y = Add(c, b)", (2, 4, 6, 6), "Conv Add"),
        ("c = Conv(x, k) s = Mul(c, planes) y = Add(s, c)", IMAGE, "Conv Mul Add"),
        ("c = Conv(x, k) s = Mul(c, planes) y = Conv(s, k)", IMAGE, "Conv Mul Conv"),
        ("p = MatMul(x, m) s = Add(p, row) y = Mul(s, row)", MATRIX, "Gemm"),
        ("p = Gemm <alpha = 2.0, beta = 0.5, transB = 1> (x, m, two) y = Mul(p, row)", MATRIX, "Gemm"),
        ("p = Gemm <beta = 0.5> (x, m) y = Add(p, row)", MATRIX, "Gemm"),
        ("p = Gemm <beta = 0.5> (x, m, column) y = Mul(p, row)", MATRIX, "Gemm Mul"),
        ("p = Gemm <transA = 1> (x, m) y = Sub(p, row)", MATRIX[::-1], "Gemm"),
        ("p = MatMul(x, m) y = Add(p, column)", MATRIX, "Gemm Add"),
        ("p = MatMul(x, m) y = Add(p, row)", (2, 5, 8), "MatMul Add"),
    ],
)
def test_scales_and_shifts_merge_into_their_layer(prepared, lines, shape, left):
    assert prepared(lines, shape) == left.split()


@pytest.mark.parametrize(
    ("equation", "operands", "shape", "rewritten"),
    [
        ("ab,bc->ac", "x, m", MATRIX, True),
        ("oi, ...i -> ...o", "m, x", (2, 5, 8), True),
        ("abcd,cde->abe", "x, cube", IMAGE, True),
        ("...d,hdk->...kh", "x, heads", IMAGE, True),
        ("...dc,cde->...e", "x, cube", (2, 7, 6), True),
        ("ab,bc->ca", "x, m", MATRIX, False),
        ("ab,bc", "x, m", MATRIX, False),
        ("ab,bc->abc", "x, m", MATRIX, False),
        ("ab,bc->c", "x, m", MATRIX, False),
        ("ab,bb->a", "x, m", MATRIX, False),
        ("ba,bc->ac", "x, m", MATRIX[::-1], False),
        ("hbcd,hdk->hbck", "x, heads", IMAGE, False),
    ],
)
def test_an_einsum_that_is_a_dense_layer_becomes_a_product(prepared, equation, operands, shape, rewritten):
    assert ("Einsum" not in prepared(f'y = Einsum <equation = "{equation}"> ({operands})', shape, 12)) == rewritten
