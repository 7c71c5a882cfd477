"""`calib.compare` and its command, checked against plain ONNX Runtime sessions and NumPy."""

import json

import numpy as np
import onnx
import onnxruntime
import pytest
import tokenizers
from cases import CASES, F, W, build, feeds, rand
from PIL import Image

import calib
from calib.api.data import open_dataset
from calib.core.dataset import InputSpec

LAYERS = "g (float[N,8] x) => (float[N,8] y, int64[N,1] label) {{ {} label = ArgMax<axis=1>(y) }}"
LINEAR = "g ({}[{},8] x) => ({}[N,8] y) {{ {} }}"


def rounded(name, scale):
    return f"{name}q = QuantizeLinear({name}, {scale}, zero) {name}d = DequantizeLinear({name}q, {scale}, zero)"


def sqnr(wanted, actual):
    wanted = np.asarray(wanted, float)
    return 10 * np.log10(np.square(wanted - wanted.mean(-1, keepdims=True)).sum() / np.square(actual - wanted).sum())


def run(path, samples):
    session = onnxruntime.InferenceSession(path)
    return np.concatenate([session.run(None, feed)[0] for feed in samples]).astype(float)


@pytest.fixture
def pair(save):
    """Two layers. The tensor between them is rounded coarsely, and the input finely."""
    reference = build(LAYERS.format("a = MatMul(x, w) b = Neg(a) y = MatMul(b, w)"), w=W)
    body = f"{rounded('x', 'fine')} a = MatMul(xd, w) b = Neg(a) {rounded('b', 'coarse')} y = MatMul(bd, w)"
    quantized = build(LAYERS.format(body), w=W, fine=F(0.03), coarse=F(2), zero=np.uint8(128))
    return save(reference, "float.onnx"), save(quantized, "int8.onnx")


@pytest.fixture
def linear(save):
    return save(build(LINEAR.format("float", "N", "float", "y = MatMul(x, w)"), w=W), "float.onnx")


def test_outputs_agree_with_numpy(pair):
    samples = feeds(rand(4, 8, n=16))
    wanted, actual = (run(path, samples) for path in pair)
    agreement = np.mean(wanted.argmax(1) == actual.argmax(1))
    cosine = np.vdot(wanted, actual) / np.linalg.norm(wanted) / np.linalg.norm(actual)
    result = calib.compare(*pair, samples)
    y, label = result.outputs.values()
    assert (y.sqnr, y.cosine, y.top1) == pytest.approx((sqnr(wanted, actual), cosine, agreement))
    assert agreement < 1 and (label.sqnr, label.cosine, label.top1) == (None, None, agreement)
    assert (result.reference.size, result.quantized.size) == tuple(path.stat().st_size for path in pair)
    each = [sqnr(*sample) for sample in zip(wanted.reshape(16, 4, 8), actual.reshape(16, 4, 8), strict=True)]
    assert [sample.sqnr for sample in result.worst] == pytest.approx(sorted(each)[:10])


def test_a_weight_only_model_is_measured_as_a_default_session_runs_it(save):
    weights, text = rand(64, 64, n=1)[0], "g (float[N,64] x) => (float[N,64] y) {{ {} y = MatMul(x, w) }}"
    stored = {"q": np.rint(weights * 30).astype(np.int8), "scale": np.full(64, 1 / 30, F)}
    reference = save(build(text.format(""), w=weights), "float.onnx")
    quantized = save(build(text.format("w = DequantizeLinear(q, scale)"), 21, 10, **stored), "int8.onnx")
    samples = feeds(rand(8, 64))
    wanted = sqnr(run(reference, samples), run(quantized, samples))
    assert calib.compare(reference, quantized, samples).sqnr == pytest.approx(wanted)


def test_each_model_carries_its_own_state(save):
    case = CASES["carried_state"]()
    text = "g (float[1,8] x, float[1,8] state) => (float[1,8] next) { t = Add(x, state) next = Mul(t, k) }"
    leaky = save(build(text, k=F(0.9)), "leaky.onnx")
    actual = [np.zeros((1, 8), F)]
    for sample in case.samples:
        actual.append((actual[-1] + sample["x"]) * F(0.9))
    result = calib.compare(save(case.model), leaky, case.samples, **case.options)
    assert result.outputs["next"].sqnr == pytest.approx(sqnr(case.truth["next"], np.array(actual[1:])), abs=1e-3)


@pytest.mark.parametrize("declared", [False, True])
def test_integer_inputs_and_outputs(linear, save, declared):
    body = "xd = DequantizeLinear(x, fine, zero) a = MatMul(xd, w) y = QuantizeLinear(a, coarse, zero)"
    if declared:  # Nothing in this graph gives the input's scale.
        body = body.replace(
            "xd = DequantizeLinear(x, fine, zero)", "c = Cast<to=1>(x) s = Sub(c, mid) xd = Mul(s, fine)"
        )
    constants = {"fine": F(0.05), "coarse": F(0.2), "zero": np.uint8(128), "mid": F(128)}
    model, samples = build(LINEAR.format("uint8", "N", "uint8", body), w=W, **constants), rand(4, 8)
    if declared:
        with pytest.raises(calib.CalibError, match="nothing gives its scale"):
            calib.compare(linear, save(model), feeds(samples))
        onnx.helper.set_model_props(model, {"calib.io": json.dumps({"x": {"scale": 0.05, "zero_point": 128}})})
    x = np.concatenate(samples)
    result = calib.compare(linear, save(model), feeds(samples))
    assert result.sqnr == pytest.approx(sqnr(x @ W, np.rint(np.rint(x / 0.05) * 0.05 @ W / 0.2) * 0.2), abs=0.01)
    assert result.tensors[0].name == "y"


def test_data_is_fitted_to_fixed_shapes_and_filler_rows_do_not_count(linear, save, tmp_path):
    fixed = save(build(LINEAR.format("float", 4, "float", "y = MatMul(x, w)"), w=np.round(W, 1)))
    np.save(tmp_path / "x.npy", x := rand(9, 8)[0])
    result = calib.compare(linear, fixed, tmp_path / "x.npy")
    assert result.samples == 3 and result.sqnr == pytest.approx(sqnr(x @ W, x @ np.round(W, 1)), abs=1e-3)


def test_another_model_is_refused(pair, linear, example_model, save):
    with pytest.raises(calib.CalibError, match="input 'image'"):
        calib.compare(linear, example_model, feeds(rand(4, 8)))
    with pytest.raises(calib.CalibError, match="lacks the output 'label'"):
        calib.compare(pair[1], linear, feeds(rand(4, 8)))
    assert list(calib.compare(pair[1], linear, feeds(rand(4, 8)), output="y").outputs) == ["y"]
    with pytest.raises(calib.CalibError, match="needs labels"):
        calib.compare(linear, linear, feeds(rand(4, 8)), max_drop=1)


def test_command(pair, cli, tmp_path):
    np.save(tmp_path / "x.npy", np.concatenate(rand(4, 8)))
    failed = cli("compare", *pair, "x.npy", "--min-sqnr", 30, "--threads", 1, status=1)
    assert "Neg" in failed.stdout and "worst samples" in failed.stdout and "under --min-sqnr 30" in failed.stderr
    same = json.loads(cli("compare", pair[0], pair[0], "x.npy", "--json", "--min-sqnr", 30).stdout)
    assert same["outputs"]["y"]["sqnr"] > 1000 and not same["tensors"] and same["float"]["latency"] > 0


def test_labels_give_accuracy_and_max_drop_sets_the_status(pair, cli, tmp_path):
    x = np.concatenate(rand(4, 8, n=25))
    wanted, actual = (run(path, [{"x": x}]).argmax(1) for path in pair)
    truth = np.where(np.arange(100) < 90, wanted, (wanted + 1) % 8)
    np.savez(tmp_path / "x.npz", x=x, truth=truth)
    accuracy = calib.compare(*pair, tmp_path / "x.npz", labels="truth", batch_size=8, max_drop=50).accuracy
    assert (accuracy.count, accuracy.reference, accuracy.quantized) == (100, 90, np.sum(actual == truth))
    assert 0 < accuracy.interval[0] < accuracy.drop < accuracy.interval[1]
    failed = cli("compare", *pair, "x.npz", "--labels", "truth", "--max-drop", 1, "--top", 0, status=1)
    assert "90.00% in float" in failed.stdout and "over --max-drop 1" in failed.stderr


def test_pictures_are_read_as_the_recording_read_them(save, tmp_path):
    for at, folder in enumerate(("day", "night")):
        (tmp_path / "data" / folder).mkdir(parents=True)
        Image.fromarray(np.random.default_rng(at).integers(0, 255, (8, 8, 3), np.uint8)).save(
            tmp_path / "data" / folder / "a.png"
        )
    text = "g (float[1,3,8,8] x) => (float[1,3,8,8] y) { y = Add(x, k) }"
    reference, shifted, data = save(build(text, k=F(0)), "float.onnx"), build(text, k=F(0.01)), tmp_path / "data"
    stated = calib.compare(reference, save(shifted), data, scale="1/255")
    assert stated.accuracy is None and "Accuracy was not measured" in stated.notes[0]
    options = open_dataset(data, [InputSpec("x", np.dtype(F), (1, 3, 8, 8))], scale="1/255").info.options
    onnx.helper.set_model_props(shifted, {"calib.data_options": options})
    inherited = calib.compare(reference, save(shifted), data)
    assert inherited.sqnr == stated.sqnr and "--scale 1/255" in " ".join(inherited.notes)
    with pytest.warns(UserWarning, match="the recording's was read with"):
        assert calib.compare(reference, save(shifted), data, scale=1).sqnr > stated.sqnr + 40


def test_folders_of_a_language_model_with_a_cache(save, tmp_path):
    """Its table is tied to its head, and a step fails unless the mask covers the past."""
    text = """g (int64[B,S] input_ids, int64[B,T] attention_mask, float[B,1,past_length,8] past_key)
        => (float[B,S,40] logits, float[B,1,T,8] present_key) {
        table = Transpose(head) e = Gather(table, input_ids) k = Unsqueeze(e, one)
        all = Concat<axis=2>(past_key, k) m = Cast<to=1>(attention_mask) u = Unsqueeze(m, axes)
        present_key = Mul(all, u) n = Neg(e) logits = MatMul(n, head) }"""
    head, words = rand(8, 40)[0], [f"w{at}" for at in range(40)]
    for name, weights in (("float", head), ("small", np.round(head, 1))):
        (tmp_path / name).mkdir()
        save(build(text, head=weights, one=np.array([1]), axes=np.array([1, 3])), f"{name}/decoder.onnx")
        config = {"model": {"decoder": {"filename": "decoder.onnx"}, "context_length": 16}}
        (tmp_path / name / "genai_config.json").write_text(json.dumps(config))
    tokenizer = tokenizers.Tokenizer(tokenizers.models.WordLevel({word: at for at, word in enumerate(words)}, "w0"))
    tokenizer.pre_tokenizer = tokenizers.pre_tokenizers.Whitespace()
    tokenizer.save(str(tmp_path / "float" / "tokenizer.json"))
    ids = np.random.default_rng(0).integers(0, 40, (2, 16))
    (tmp_path / "text.txt").write_text(" ".join(words[at] for at in ids.flat))
    result = calib.compare(tmp_path / "float", tmp_path / "small", tmp_path / "text.txt")
    logits = -head.T[ids[:, :-1]].astype(float) @ head
    losses = np.log(np.exp(logits).sum(-1)) - np.take_along_axis(logits, ids[:, 1:, None], 2)[..., 0]
    assert result.outputs["logits"].reference_perplexity == pytest.approx(np.exp(losses.mean()), rel=1e-4)
    assert result.outputs["logits"].kl > 0 and not result.outputs["present_key"].judged
    assert result.quantized.prompt == 16 and result.quantized.prefill > 0 and result.quantized.per_token > 0
    assert {tensor.name for tensor in result.tensors} == {"e", "logits"}


def test_a_folder_must_hold_one_model(pair, tmp_path):
    with pytest.raises(calib.CalibError, match=r"several models; give one of them: float.onnx, int8.onnx"):
        calib.compare(tmp_path, pair[1], feeds(rand(4, 8)))


def test_layers_that_are_measured_together_share_a_row(save, cli, tmp_path):
    graph = LINEAR.format("float", "N", "float", "first = MatMul(x, a) y = MatMul(first, b)")
    w = np.resize(W, (8, 8))
    models = save(build(graph, a=w, b=w), "f.onnx"), save(build(graph, a=w * 8, b=np.round(w, 1) / 8), "q.onnx")
    np.save(tmp_path / "x.npy", np.concatenate(rand(4, 8, n=2)))
    said = cli("compare", *models, "x.npy").stdout
    assert said.count("2 layers") == 1 and "The row of first also stands for y." in said
