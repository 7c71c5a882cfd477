import re

import numpy as np
import onnx
import onnxruntime
import pytest
from cases import CASES, F, W, build, feeds, rand
from quantized import kernels, layers, nodes, normal, outputs, sqnr, weights

import calib
from calib.quant.emit import save as saving

INT8 = ("uint8", "int8")
UINT8 = {"activations": "uint8"}
TWO_LAYERS = "g (float[4,8] x) => (float[4,8] y) { a = MatMul(x, first) b = Tanh(a) y = MatMul(b, second) }"
SAMPLES = feeds(rand(4, 8, n=48))


@pytest.fixture
def quantize(save, tmp_path):
    """Record a model and quantize it. Give the two files and the summary.

    Activations are uint8, since by default layers as small as these would compute in float.
    """

    def run(model, samples=SAMPLES, recording=None, **options):
        path, out = save(model), tmp_path / "int8.onnx"
        result = calib.quantize(path, calib.record(path, samples, **(recording or {})), out, **UINT8 | options)
        onnx.checker.check_model(out)
        return path, out, result

    return run


def two_layers(**versions):
    return build(TWO_LAYERS, first=W / 3, second=W.T, **versions)


def test_example_from_the_command_line(cli, example_model, example_data, example_dump, tmp_path):
    options = "--target", "x86-vnni", "--activations", "uint8"
    text = cli("quantize", example_model, example_dump, "-o", "int8.onnx", *options).stdout
    out, images = tmp_path / "int8.onnx", [{"image": np.load(example_data)["image"].astype(F)}]
    assert "Quantized 5 layers, with 100.0%" in text and "x86 with VNNI" in text and len(text.splitlines()) < 6
    assert layers(out) == [INT8] * 5 and out.stat().st_size < example_model.stat().st_size / 3
    ran = kernels(out)
    assert (ran["QLinearConv"], ran["QGemm"], ran["BatchNormalization"]) == (3, 2, 0)
    result = calib.quantize(example_model, example_dump, out)
    assert result.target.startswith("this CPU (") and sqnr(example_model, out, images) > 33


@pytest.mark.parametrize(
    ("options", "activations", "limit", "centred"),
    [
        ({"target": "x86-vnni"}, "uint8", 127, False),
        ({"target": "x86"}, "uint8", 64, False),
        ({"target": "arm"}, "int8", 127, False),
        ({"target": "tensorrt"}, "int8", 127, True),
        ({"target": "arm", "symmetric": True}, "int8", 127, True),
        ({"target": "x86", "activations": "int16"}, "int16", 127, False),
    ],
)
def test_targets(example_model, example_data, example_dump, tmp_path, options, activations, limit, centred):
    out = tmp_path / "int8.onnx"
    calib.quantize(example_model, example_dump, out, **options | {"activations": activations})
    stored, every = weights(out), onnx.load(out).graph.node
    assert layers(out) == [(activations, "int8")] * 5
    integers = [stored.get(node.input[0]) for node in every if node.op_type == "DequantizeLinear"]
    assert {abs(array).max() for array in integers if np.ndim(array) > 1} == {limit}
    zeros = {int(stored[node.input[2]]) for node in every if node.op_type == "QuantizeLinear"}
    assert zeros == {0 if centred else np.iinfo(activations).min}  # No tensor of the example is negative.
    assert any(array.dtype == np.int32 for array in stored.values()) == (options["target"] != "tensorrt")
    options = onnxruntime.SessionOptions()
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    feed = {"image": np.load(example_data)["image"][:32].astype(F)}
    wanted, actual = (onnxruntime.InferenceSession(path, options).run(None, feed)[0] for path in (example_model, out))
    assert np.square(actual - wanted).sum() < 1e-3 * np.square(wanted).sum()


def test_a_layer_goes_by_the_name_that_a_comparison_shows(example_model, example_dump, tmp_path):
    result = calib.quantize(example_model, example_dump, tmp_path / "int8.onnx", exclude="relu3_out")
    assert result.floats == {"as asked": ["conv3"]}


def test_the_pool_after_a_float_layer_runs_in_float(example_model, example_dump, tmp_path):
    calib.quantize(example_model, example_dump, tmp_path / "int8.onnx", exclude="conv1", target="x86-vnni", **UINT8)
    kernels(tmp_path / "int8.onnx")
    order = [node.op_type for node in onnx.load(tmp_path / "int8.optimized.onnx").graph.node]
    assert order.index("MaxPool") < order.index("QuantizeLinear")


def test_method_sets_the_range(quantize):
    def top(**options):
        out = quantize(two_layers(), smooth=False, target="x86-vnni", **options)[1]
        first, stored = next(n for n in onnx.load(out).graph.node if n.input[0] == "x"), weights(out)
        return stored[first.input[1]] * (255 - int(stored[first.input[2]]))

    values = np.array([feed["x"] for feed in SAMPLES])
    assert top(method="minmax") == pytest.approx(values.max(), rel=0.02)
    assert top(method="percentile", percentile=90) == pytest.approx(np.percentile(values, 90), rel=0.02)


@pytest.mark.parametrize(
    ("options", "wanted"),
    [
        ({"exclude": "a"}, [False, True]),
        ({"exclude": "b"}, [True, False]),
        ({"exclude": ["sec*"]}, [True, False]),
        ({"include": ["first"]}, [True, False]),
        ({"include": "MatMul", "exclude": "y"}, [True, False]),
    ],
)
def test_patterns(quantize, options, wanted):
    _, out, result = quantize(two_layers(), **options)
    assert [all(types) for types in layers(out)] == wanted
    assert list(result.floats) == ["as asked"] and result.share == 0.5


@pytest.mark.parametrize(
    "name",
    ["if_branches", "local_function", "contrib_operator", "initializer_as_input", "mask_lowest", "mask_minus_inf"],
)
def test_cases_with_weights(quantize, name):
    case = CASES[name]()
    path, out, _ = quantize(case.model, case.samples)
    assert layers(out) and all(map(all, layers(out)))
    assert sqnr(path, out, case.samples) > 25
    if name.startswith("mask"):
        assert not outputs(out, case.samples)[..., 6:].any()


def test_old_opset_constant_nodes_and_batch_normalization(quantize):
    model = build(
        """g (float[1,3,8,8] x) => (float[1,4,6,6] y) { w = Constant<value=float[1] {0}>() c = Conv(x, w)
        d = Add(c, bias) n = BatchNormalization(d, gain, shift, shift, gain) y = Relu(n) }""",
        opset=9,
        ir=4,
        bias=normal(4, 1, 1),
        gain=np.arange(1, 5, dtype=F),
        shift=normal(4),
    )
    model.graph.node[0].attribute[0].t.CopyFrom(onnx.numpy_helper.from_array(normal(4, 3, 3, 3)))
    samples = feeds(rand(1, 3, 8, 8, n=8))
    path, out, _ = quantize(model, samples)
    assert layers(out) == [INT8] and sqnr(path, out, samples) > 30
    assert not {"Constant", "BatchNormalization"} & {node.op_type for node in onnx.load(out).graph.node}


def test_tied_head_and_embedding_table(quantize):
    table = normal(600, 64) * np.exp(normal(600, 1))
    model = build(
        "g (int64[1,T] i) => (float[1,T,600] y) { e = Gather(table, i) t = Transpose(table) y = MatMul(e, t) }",
        table=table,
    )
    samples = [{"i": np.arange(start, 600, 6)[None]} for start in range(6)]
    path, out, result = quantize(model, samples)
    assert layers(out) == [INT8] and [*result.weight_only.values()] == [["e"]] and sqnr(path, out, samples) > 25
    assert max(array.size for array in weights(out).values() if array.dtype == F) <= 600
    [lookup] = [
        node for node in onnx.load(out).graph.node if node.op_type == "Gather" and "scales" not in node.input[0]
    ]
    assert weights(out)[lookup.input[0]].dtype == np.int8  # Or the whole table would be converted on every run.


def test_weights_that_layers_share_are_stored_once(quantize):
    model = build(
        """g (float[4,8] x) => (float[4,8] y) { t = Transpose(w) u = Transpose(w) v = Identity(u)
        a = MatMul(x, t) b = MatMul(a, u) y = MatMul(b, v) }""",
        w=W / 3,
    )
    path, out, _ = quantize(model)
    assert layers(out) == [INT8] * 3 and sqnr(path, out, SAMPLES) > 25
    assert sum(array.ndim == 2 for array in weights(out).values()) == 1


def test_recurrent_weights_are_stored_in_int8(quantize):
    model = build(
        'g (float[5,1,8] x) => (float[1,1,16] y) { "", y = LSTM<hidden_size=16>(x, w, r) }',
        w=normal(1, 64, 8, scale=0.3),
        r=normal(1, 64, 16, scale=0.3),
    )
    samples = feeds(rand(5, 1, 8))
    path, out, result = quantize(model, samples)
    assert [*result.weight_only.values()] == [["y"]] and sqnr(path, out, samples) > 35
    assert [array.dtype for array in weights(out).values() if array.size > 64] == [np.int8] * 2


@pytest.mark.parametrize("shape", ["1,4,8", "N,4,8", "4,8"])
def test_a_matmul_with_a_bias_runs_in_integers(quantize, shape):
    model = build(f"g (float[{shape}] x) => (float[{shape}] y) {{ m = MatMul(x, w) y = Add(b, m) }}", w=W, b=normal(8))
    samples = feeds(rand(*[1, 4, 8][-len(shape.split(",")) :]))
    path, out, _ = quantize(model, samples)
    assert not {"Gemm", "MatMul"} & kernels(out).keys() and sqnr(path, out, samples) > 30


@pytest.mark.parametrize("count", [3, 32])
@pytest.mark.parametrize("activation", ["Relu(a)", "Clip(a, zero, top)", "Clip(a, bottom, top)"])
@pytest.mark.parametrize(
    ("layer", "shape", "kernel"), [("Gemm", (1, 32), "QGemm"), ("Conv", (1, 32, 4, 4), "QLinearConv")]
)
def test_headroom_never_costs_the_layer_before_an_activation_its_kernel(
    quantize, layer, shape, kernel, activation, count
):
    sizes, taps = ",".join(map(str, shape)), (1,) * (len(shape) - 2)
    text = f"""g (float[{sizes}] x) => (float[{sizes}] y) {{
        a = {layer}(x, w) r = {activation} b = {layer}(r, v) s = Relu(b) y = {layer}(s, u) }}"""
    matrices = {name: normal(32, 32, *taps, seed=seed, scale=0.2) for seed, name in enumerate("wvu")}
    model = build(text, zero=F(0), top=F(6), bottom=F(-1), **matrices)
    ran = kernels(quantize(model, feeds(rand(*shape, n=count)), skip="precision", target="x86-vnni")[1])
    assert ran[kernel] >= 2 and not ran[f"Fused{layer}"] + ran["Clip"] + ran["Relu"]


@pytest.mark.parametrize("activation", ["Relu(a)", "Clip(a, bottom, top)", "Clip(a, , top)"])
@pytest.mark.parametrize(("layer", "shape"), [("Gemm(x, w, b)", (4, 8)), ("MatMul(x, w)", (1, 4, 8))])
def test_a_product_keeps_its_kernel_before_an_activation_that_is_not_rounded(quantize, layer, shape, activation):
    sizes, samples = ",".join(map(str, shape)), feeds(rand(*shape, n=32))
    text = f"g (float[{sizes}] x) => (float[{sizes}] y) {{ a = {layer} r = {activation} y = Add(r, x) }}"
    path, out, _ = quantize(build(text, w=W / 3, b=normal(8), top=F(1), bottom=F(-1)), samples, target="x86")
    assert not {"Gemm", "FusedGemm", "MatMul"} & kernels(out).keys() and sqnr(path, out, samples) > 30


def test_a_large_bias_beside_tiny_weights_survives(quantize):
    w = normal(4, 3, 1, 1) * np.array([1, 1e-9, 0, 1], F)[:, None, None, None]
    model = build(
        "g (float[1,3,4,4] x) => (float[1,4,4,4] y) { p = Conv(x, w, b) q = Conv(x, w, b) y = Add(p, q) }",
        w=w,
        b=np.array([0, 5, -3, 1], F),
    )
    samples = feeds(rand(1, 3, 4, 4))
    path, out, _ = quantize(model, samples)
    np.testing.assert_allclose(outputs(out, samples), outputs(path, samples), atol=0.3)


def test_boxes_and_scores_stay_apart(quantize):
    rng = np.random.default_rng(0)
    samples = [{"x": rng.uniform(0, 1, (1, 8, 4, 4)).astype(F)} for _ in range(8)]
    model = build(
        """g (float[1,8,4,4] x) => (float[1,6,4,4] y, float[1,2,4,4] z) { box = Conv(x, wb) logit = Conv(x, ws)
        p = Sigmoid(logit) y = Concat<axis=1>(box, p) z = Conv(y, pick) }""",
        wb=abs(normal(4, 8, 1, 1, scale=150)),
        ws=normal(2, 8, 1, 1),
        pick=np.eye(6, dtype=F)[4:, :, None, None],
    )
    path, out, result = quantize(model, samples, smooth=False)
    for output in (0, 1):
        wanted, actual = (outputs(each, samples, output)[:, :, -2:] for each in (path, out))
        np.testing.assert_allclose(actual, wanted, atol=0.02)
    assert [*(result.floats | result.weight_only).values()] == [["z"]]


def test_an_input_with_nan_stays_in_float(quantize):
    model = build(
        "g (float[4,8] x) => (float[4,8] y, float[4,8] z) { y = MatMul(x, w) s = Sqrt(x) z = MatMul(s, w) }", w=W
    )
    _, out, result = quantize(model)
    assert [all(types) for types in layers(out)] == [True, False] and "NaN" in repr(result)


BRANCHES = """g (float[4,8] x, int64 rate) => (float[4,8] y) { c = Equal(rate, high) y = If(c) <
    then_branch = a () => (float[4,8] p) { p = MatMul(x, w) },
    else_branch = b () => (float[4,8] q) { q = MatMul(x, v) }> }"""


def test_a_fixed_input_folds_its_if_and_other_values_are_refused(quantize):
    model = build(BRANCHES, high=np.array(16000), w=W, v=W.T)
    path, out, result = quantize(model, recording={"set": {"rate": 16000}})
    assert layers(out) == [INT8] and "If" not in kernels(out) and "rate=16000" in repr(result)
    assert sqnr(path, out, [{**feed, "rate": np.array(16000)} for feed in SAMPLES]) > 30
    with pytest.raises(Exception, match="quantized for rate=16000"):
        outputs(out, [{**SAMPLES[0], "rate": np.array(8000)}])


def test_data_and_fixed_values_are_never_overwritten(save, tmp_path):
    path, rate, data = save(build(BRANCHES, high=np.array(1), w=W, v=W.T)), tmp_path / "rate.npy", tmp_path / "x.npy"
    np.save(rate, np.array(1))
    np.save(data, rand(4, 8))
    stats = calib.record(path, SAMPLES, set={"rate": 1})
    for out in (rate, data):
        with pytest.raises(calib.CalibError, match="overwrite the input"):
            calib.quantize(path, stats, out, data=data, set={"rate": rate})


def test_weights_that_no_integer_operator_takes_are_named(quantize):
    text = 'g (float[4,8] x) => (float[8,4] y) { a = MatMul(x, w) y = Einsum<equation="ij,jk->ki">(a, w) }'
    assert quantize(build(text, w=W))[2].floats == {"since Einsum has no Q/DQ form": ["y"]}


def test_a_branch_that_never_ran_stays_in_float_and_is_named(quantize):
    model = build(BRANCHES.replace("q = MatMul(x, v)", "n = Neg(x) q = MatMul(n, v)"), high=np.array(1), w=W, v=W.T)
    path, out, result = quantize(model, [{**feed, "rate": np.array(1)} for feed in SAMPLES])
    assert sorted(map(all, layers(out))) == [False, True] and list(result.floats.values()) == [["q"]]
    assert sqnr(path, out, [{**SAMPLES[0], "rate": np.array(0)}]) > 100


def test_layers_in_a_loop_body(quantize):
    model = build(
        """g (float[4,8] x) => (float[4,8] y) { s = MatMul(x, w) y = Loop(n, go, s) <body = b (int64 i, bool c,
        float[4,8] v) => (bool d, float[4,8] o) { d = Identity(c) m = MatMul(v, w) o = Tanh(m) }> }""",
        w=W / 4,
        n=np.array(3),
        go=np.array(True),
    )
    path, out, _ = quantize(model)
    assert layers(out) == [INT8] * 2 and sqnr(path, out, SAMPLES) > 25


def test_quiet_samples_keep_their_precision(quantize):
    model = build(
        "g (float[1,1,T] x) => (float[1,8,U] y) { c = Conv<strides=[4]>(x, w, b) y = Sub(c, rest) }",
        w=normal(8, 1, 16),
        b=normal(8),
        rest=normal(8)[:, None],
    )
    samples = [{"x": normal(1, 1, 64, seed=seed, scale=[1, 1e-3, 1e-2, 0][seed % 4])} for seed in range(32)]
    path, out, result = quantize(model, samples)
    assert layers(out) == [INT8] and [each.source for each in result.tensors if each.encoding["dynamic"]] == ["x"]
    assert sqnr(path, out, samples[1::4]) > 30 and abs(outputs(out, samples[3::4])).max() < 1e-5


def test_float16(quantize):
    model = build(TWO_LAYERS.replace("float", "float16"), first=(W / 3).astype("f2"), second=W.T.astype("f2"))
    samples = [{"x": feed["x"].astype("f2")} for feed in SAMPLES]
    path, out, _ = quantize(model, samples)
    assert layers(out) == [INT8] * 2 and sqnr(path, out, samples) > 30
    assert onnxruntime.InferenceSession(out).run(None, samples[0])[0].dtype == np.float16


def test_weights_go_to_their_own_file_past_the_limit(quantize, monkeypatch, tmp_path):
    monkeypatch.setattr(saving, "MOST_INLINE_BYTES", 1000)
    case = CASES["external_data"]()
    path, out, result = quantize(case.model, case.samples)
    assert result.files == [out, tmp_path / "int8.onnx.data"] and sqnr(path, out, case.samples) > 30
    assert sorted(file.name for file in tmp_path.iterdir()) == ["int8.onnx", "int8.onnx.data", "model.onnx"]


def test_a_minmax_only_dump_serves_and_says_what_it_lacks(quantize):
    path, out, result = quantize(two_layers(), recording={"minmax_only": True})
    assert sqnr(path, out, SAMPLES) > 30 and "--minmax-only" in repr(result)


def test_the_same_inputs_give_the_same_file(quantize):
    assert len({quantize(two_layers(), data=SAMPLES)[1].read_bytes() for _ in range(2)}) == 1


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({"exclude": "MatMul"}, "nothing in .* as asked: a, y"),
        ({"exclude": "typo"}, "matches no layer"),
        ({"target": "gpu"}, "no target 'gpu'"),
        ({"target": "tensorrt", "activations": "uint8"}, "symmetric int8"),
        ({"activations": "int4"}, "choose from"),
        ({"method": "best"}, "no range method"),
        ({"min_sqnr": 30}, "without --data"),
        ({"limit": 3}, "without --data"),
        ({"data": SAMPLES[:1]}, "at least 2 samples"),
        ({"data": SAMPLES, "metric": lambda wanted, actual: "good"}, "one number"),
        ({"data": SAMPLES, "min_sqnr": 90}, "cannot be reached"),
    ],
)
def test_bad_options_leave_the_output_alone(quantize, tmp_path, options, words):
    (tmp_path / "int8.onnx").write_text("earlier")
    with pytest.raises(calib.CalibError, match=words):
        quantize(two_layers(), force=True, **options)
    assert (tmp_path / "int8.onnx").read_text() == "earlier" and len(list(tmp_path.iterdir())) == 2


def test_a_model_with_no_weights_is_refused(quantize):
    case = CASES["boxes_and_scores"]()
    with pytest.raises(calib.CalibError, match="no Conv, MatMul or Gemm"):
        quantize(case.model, case.samples)


def test_wrong_files_are_refused(quantize, save, tmp_path):
    path, out, _ = quantize(two_layers())
    stats = calib.record(path, SAMPLES, out=tmp_path / "stats.h5")
    other = save(build(TWO_LAYERS, first=W, second=W), "other.onnx")
    for model, dump, target, words in [
        (path, stats, path, "overwrite the input"),
        (path, stats.path, stats.path, "overwrite the input"),
        (other, stats, out, "not the model that was recorded"),
        (out, calib.record(out, SAMPLES), tmp_path / "twice.onnx", "already quantized"),
    ]:
        with pytest.raises(calib.CalibError, match=re.escape(words)):
            calib.quantize(model, dump, target)
    assert not any(node.op_type == "QuantizeLinear" for node in nodes(onnx.load(path).graph))


@pytest.mark.parametrize("options", [{"exclude": "middle"}, {"exclude": "middle", "target": "arm"}])
def test_the_runtime_does_not_round_a_float_layer_between_integer_ones(quantize, options):
    sizes = np.geomspace(1, 1000, 8, dtype=F)
    text = """g (float[1,8,6,6] x) => (float[1,8,6,6] y) { a = Conv(x, first) b = Relu(a) c = Conv(b, middle)
        d = Relu(c) e = Conv(d, last) y = Conv(e, first) }"""
    model = build(
        text,
        first=normal(8, 8, 1, 1),
        middle=normal(8, 8, 1, 1) * sizes[:, None, None, None],
        last=normal(8, 8, 1, 1) / sizes[:, None, None],
    )
    _, out, _ = quantize(
        model,
        feeds(rand(1, 8, 6, 6, n=16)),
        **options | {"activations": "int8" if "target" in options else "uint8", "skip": ["smoothing", "precision"]},
    )
    assert kernels(out)["QLinearConv"] <= 2
    optimized = onnx.load(out.with_suffix(".optimized.onnx"))
    assert any(each.name == "middle" and each.data_type == each.FLOAT for each in optimized.graph.initializer)
    assert not any(node.op_type == "QuantizeLinear" and node.input[0] == "middle" for node in optimized.graph.node)
