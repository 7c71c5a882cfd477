"""4-bit weights, tied heads, and activations that are scaled for each token."""

import numpy as np
import onnx
import onnxruntime
import pytest
from language import HIDDEN, VOCABULARY, WIDTH, language_model, sqnr, windows
from onnx import numpy_helper, parser

import calib
from calib.quant.emit import save
from calib.quant.graph import storage

TEST = windows(8, seed=1)


@pytest.fixture(scope="module")
def recorded(tmp_path_factory):
    model = language_model(tmp_path_factory.mktemp("language") / "float.onnx")
    return model, calib.record(model, windows(16))


def nodes(path, op_type):
    """The attributes of each such node."""
    found = (node for node in onnx.load(path).graph.node if node.op_type == op_type)
    return [{each.name: onnx.helper.get_attribute_value(each) for each in node.attribute} for node in found]


def large(path):
    """The initializers that could be the table."""
    return [tensor for tensor in onnx.load(path).graph.initializer if np.prod(tensor.dims) >= VOCABULARY * WIDTH]


def one_layer(path, body, shape, **weights):
    model = parser.parse_model(
        f'<ir_version: 8, opset_import: ["": 13]> g (float{shape} x) => (float[] y) {{ {body} }}'
    )
    model.graph.output[0].type.tensor_type.ClearField("shape")
    model.graph.initializer.extend(numpy_helper.from_array(np.float32(each), name) for name, each in weights.items())
    onnx.save(model, path)
    return path


def test_4_bits_from_the_dump_beat_plain_rounding_by_either_step(tmp_path, recorded):
    model, stats = recorded
    plain = onnx.load(model)
    for tensor in (tensor for tensor in plain.graph.initializer if tensor.name.startswith("w_")):
        blocks = numpy_helper.to_array(tensor).reshape(-1, 32, tensor.dims[1])
        step = np.ptp(blocks, axis=1, keepdims=True) / 15
        tensor.raw_data = (np.rint(blocks / step) * step).tobytes()
    onnx.save(plain, tmp_path / "plain.onnx")
    scores = []
    for skip in (["channel_scaling", "scale_search"], ["channel_scaling"], ["scale_search"], []):
        calib.quantize(model, stats, tmp_path / "q.onnx", weights="int4", skip=skip)
        scores.append(sqnr(model, tmp_path / "q.onnx", TEST))
    assert scores[0] > sqnr(model, tmp_path / "plain.onnx", TEST) - 1
    assert min(scores[1:]) > scores[0] + 1
    # The scales were folded into the normalization and the layer before.
    assert len(nodes(tmp_path / "q.onnx", "Mul")) == 1


@pytest.mark.parametrize(("activations", "level"), [(None, 4), ("dynamic", 4), ("float", 0)])
def test_the_head_and_the_table_keep_8_bits(tmp_path, recorded, activations, level):
    result = calib.quantize(*recorded, tmp_path / "q.onnx", weights="int4", block_size=64, activations=activations)
    onnx.checker.check_model(tmp_path / "q.onnx", full_check=True)
    products = nodes(tmp_path / "q.onnx", "MatMulNBits")
    assert [(each["bits"], each["N"]) for each in products] == [(4, HIDDEN), (4, HIDDEN), (4, WIDTH), (8, VOCABULARY)]
    assert {(each["block_size"], each["accuracy_level"]) for each in products} == {(64, level)}
    assert nodes(tmp_path / "q.onnx", "GatherBlockQuantized")[0]["bits"] == 8
    assert "4-bit weights in blocks of 64" in result.lines()[0]
    assert result.share_in_8_bits == (level == 4)
    assert sqnr(recorded[0], tmp_path / "q.onnx", TEST) > 20


@pytest.mark.parametrize("weights", ["int8", "int4"])
@pytest.mark.parametrize(("head", "copies"), [("transposed", 1), ("copy", 1), ("own", 2)])
def test_a_tied_head_is_stored_once(tmp_path, weights, head, copies):
    model = language_model(tmp_path / "float.onnx", head)
    calib.quantize(model, calib.record(model, windows(8)), tmp_path / "q.onnx", weights=weights)
    assert [numpy_helper.to_array(each).itemsize for each in large(tmp_path / "q.onnx")] == [1] * copies
    assert sqnr(model, tmp_path / "q.onnx", TEST) > {"int8": 28, "int4": 20}[weights]


@pytest.mark.parametrize("weights", ["int8", "int4"])
def test_a_merged_decoders_branch_that_never_ran_shares_the_quantized_weights(tmp_path, weights):
    merged = onnx.load(language_model(tmp_path / "plain.onnx"))
    graph, branches = merged.graph, {}
    for role in ("then_branch", "else_branch"):
        body = onnx.helper.make_graph(graph.node, role, [], graph.output)
        shared = {"input_ids", *(tensor.name for tensor in graph.initializer)}
        for names in (side for node in body.node for side in (node.input, node.output)):
            names[:] = [name if name in shared else f"{role}/{name}" for name in names]
        body.output[0].name, branches[role] = f"{role}/logits", body
    del graph.node[:]
    graph.node.append(onnx.helper.make_node("If", ["use_cache_branch"], ["logits"], **branches))
    graph.input.append(onnx.helper.make_tensor_value_info("use_cache_branch", onnx.TensorProto.BOOL, [1]))
    onnx.save(merged, model := tmp_path / "merged.onnx")
    first, later = ([feed | {"use_cache_branch": np.array([cached])} for feed in TEST] for cached in (False, True))
    result = calib.quantize(model, first, tmp_path / "q.onnx", weights=weights, search=True)
    assert len(large(tmp_path / "q.onnx")) == 1
    assert not result.floats
    assert result.outcome.kept
    assert min(sqnr(model, tmp_path / "q.onnx", feeds) for feeds in (first, later)) > 20


def test_float16_stays_float16(tmp_path):
    model = language_model(tmp_path / "float.onnx", dtype=np.float16)
    result = calib.quantize(model, calib.record(model, windows(8)), tmp_path / "q.onnx", weights="int4")
    graph = onnx.load(tmp_path / "q.onnx").graph
    assert onnx.TensorProto.FLOAT not in {tensor.data_type for tensor in graph.initializer}
    assert "Cast" not in {node.op_type for node in graph.node}
    assert (result.share, len(result.smoothed)) == (1, 3)
    assert sqnr(model, tmp_path / "q.onnx", TEST) > 20


@pytest.mark.parametrize("inputs", [16, 33, 96, 100])
@pytest.mark.parametrize("body", ["y = MatMul(x, w)", "y = Gemm<transB = 1>(x, turned, b)"])
def test_weights_that_lie_on_16_levels_are_kept_exactly(tmp_path, body, inputs):
    rng = np.random.default_rng(0)
    levels = rng.integers(16, size=(inputs, 300))
    levels[::32], levels[1::32] = 15, 0
    weight = (levels - rng.integers(16, size=300)) * rng.uniform(0.01, 1, 300)
    weight[:, 7] = 0
    model = one_layer(
        tmp_path / "float.onnx", body, f"[n, {inputs}]", w=weight, turned=weight.T, b=rng.normal(size=300)
    )
    feeds = [{"x": rng.normal(size=(32, inputs)).astype(np.float32)}]
    options = {"weights": "int4", "activations": "float", "smooth": False}
    calib.quantize(model, calib.record(model, feeds), tmp_path / "q.onnx", **options)
    assert len(nodes(tmp_path / "q.onnx", "MatMulNBits")) == 1
    assert sqnr(model, tmp_path / "q.onnx", feeds) > 100


def test_a_table_whose_rows_end_inside_a_block(tmp_path, recorded):
    calib.quantize(*recorded, tmp_path / "q.onnx", weights="int4", block_size=128)
    assert sqnr(recorded[0], tmp_path / "q.onnx", TEST) > 20


def test_data_improves_4_bit_weights(tmp_path):
    rng = np.random.default_rng(0)
    model = one_layer(tmp_path / "float.onnx", "y = MatMul(x, w)", "[1, n, 200]", w=rng.normal(size=(200, 48)))
    mixing = rng.normal(size=(20, 200))
    feeds = [
        {"x": np.float32(rng.normal(size=(1, 64, 20)) @ mixing + rng.normal(size=(64, 200)) / 4)} for _ in range(40)
    ]
    stats = calib.record(model, feeds[:32])
    calib.quantize(model, stats, tmp_path / "dump.onnx", weights="int4")
    calib.quantize(model, stats, tmp_path / "data.onnx", weights="int4", data=feeds[:32])
    assert [each["bits"] for each in nodes(tmp_path / "data.onnx", "MatMulNBits")] == [4]
    assert sqnr(model, tmp_path / "data.onnx", feeds[32:]) > sqnr(model, tmp_path / "dump.onnx", feeds[32:]) + 6


def test_a_goal_raises_some_layers_to_8_bits(tmp_path, recorded):
    model, stats = recorded
    plain = calib.quantize(model, stats, tmp_path / "plain.onnx", weights="int4", data=windows(16))
    goal = plain.measured.scorecard.sqnr + 2
    result = calib.quantize(model, stats, tmp_path / "q.onnx", weights="int4", data=windows(16), min_sqnr=goal)
    assert {each["bits"] for each in nodes(tmp_path / "q.onnx", "MatMulNBits")[:3]} == {4, 8}
    assert result.share == 1
    assert sqnr(model, tmp_path / "q.onnx", TEST) > goal - 1


def test_a_large_models_weights_wait_on_disk_and_go_beside_it(tmp_path, recorded, monkeypatch):
    calib.quantize(*recorded, tmp_path / "small.onnx", weights="int4")
    monkeypatch.setattr(storage, "IN_MEMORY", 0)
    monkeypatch.setattr(save, "MOST_INLINE_BLOCK_BYTES", 0)
    result = calib.quantize(*recorded, tmp_path / "large.onnx", weights="int4")
    assert [file.name for file in result.files] == ["large.onnx", "large.onnx.data"]
    small, beside = (onnxruntime.InferenceSession(tmp_path / name) for name in ("small.onnx", "large.onnx"))
    np.testing.assert_array_equal(small.run(None, TEST[0]), beside.run(None, TEST[0]))


def test_a_language_models_activations_are_scaled_at_run_time(tmp_path):
    model = language_model(tmp_path / "float.onnx", width=192, hidden=2048)
    result = calib.quantize(model, calib.record(model, windows(8)), tmp_path / "q.onnx", target="x86-vnni")
    rounded = [each.encoding for each in result.tensors if each.encoding]
    assert rounded
    assert all(encoding["dynamic"] for encoding in rounded)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"weights": "int3"}, "choose from int8, int4"),
        ({"block_size": 32}, "without --weights int4"),
        ({"weights": "int4", "block_size": 48}, "choose from 16, 32"),
        ({"weights": "int4", "activations": "uint8"}, "dynamic or float"),
        ({"weights": "int4", "target": "tensorrt"}, "takes no 4-bit weights"),
        ({"weights": "int4", "exclude": "MatMul"}, "can have 4-bit weights"),
    ],
)
def test_refusals(tmp_path, recorded, options, message):
    with pytest.raises(calib.CalibError, match=message):
        calib.quantize(*recorded, tmp_path / "q.onnx", **options)


def test_layers_that_are_fitted_in_many_stages_get_the_same_weights(tmp_path, recorded):
    """The smaller budget still holds every sample, but only one layer's sums at a time."""
    for name, memory in (("whole", "1G"), ("staged", "1M")):
        result = calib.quantize(*recorded, tmp_path / f"{name}.onnx", weights="int4", data=windows(32), memory=memory)
        assert {each.weight_encoding["method"] for each in result.decisions[1:4]} == {"gptq"}
    assert sqnr(tmp_path / "whole.onnx", tmp_path / "staged.onnx", TEST) > 40


def test_a_layer_that_4_bits_would_ruin_is_spared(tmp_path):
    """Features come in units far apart, and their weights make up for that."""
    rng = np.random.default_rng(0)
    units = 10 ** rng.uniform(-2, 3, 32)
    weights = {"v": rng.normal(size=(32, 256)) / units[:, None], "w": rng.normal(size=(256, 256))}
    model = one_layer(tmp_path / "float.onnx", "h = MatMul(x, v)  a = Relu(h)  y = MatMul(a, w)", "[n, 32]", **weights)
    feeds = [{"x": np.float32(rng.normal(size=(64, 32)) * units)} for _ in range(12)]
    calib.quantize(model, calib.record(model, feeds[:8]), tmp_path / "q.onnx", weights="int4")
    assert nodes(tmp_path / "q.onnx", "MatMulNBits")[-1]["bits"] == 4
    assert sqnr(model, tmp_path / "q.onnx", feeds[8:]) > 17
