import json

import numpy as np
import onnxruntime
import pytest
from cases import CASES, W, build, feeds, rand

import calib
from calib.quant.measure import Error

LAYERS = "g (float[4,8] x) => (float[4,8] y, int64[4,1] label) {{ {} label = ArgMax<axis=1>(y) }}"


def rounded(name, scale):
    return f"{name}q = QuantizeLinear({name}, {scale}, zero) {name}d = DequantizeLinear({name}q, {scale}, zero)"


@pytest.fixture
def pair(save):
    """Two layers. The tensor between them is rounded coarsely, and the input finely."""
    reference = build(LAYERS.format("a = MatMul(x, w) b = Neg(a) y = MatMul(b, w)"), w=W)
    body = f"{rounded('x', 'fine')} a = MatMul(xd, w) b = Neg(a) {rounded('b', 'coarse')} y = MatMul(bd, w)"
    quantized = build(LAYERS.format(body), w=W, fine=np.float32(0.03), coarse=np.float32(2), zero=np.uint8(128))
    return save(reference, "float.onnx"), save(quantized, "int8.onnx")


def test_outputs_agree_with_numpy(pair):
    samples = feeds(rand(4, 8, n=16))
    sessions = map(onnxruntime.InferenceSession, pair)
    wanted, actual = (np.concatenate([s.run(["y"], feed)[0] for feed in samples]).astype(float) for s in sessions)
    centred, noise = (rows - rows.mean(1, keepdims=True) for rows in (wanted, actual - wanted))
    agreement = np.mean(wanted.argmax(1) == actual.argmax(1))
    cosine = np.vdot(wanted, actual) / np.linalg.norm(wanted) / np.linalg.norm(actual)
    result = calib.compare(*pair, samples)
    assert result.outputs["y"] == pytest.approx(
        (10 * np.log10((centred**2).sum() / (noise**2).sum()), cosine, agreement)
    )
    assert agreement < 1 and result.outputs["label"] == (None, None, agreement)
    assert (result.reference.size, result.quantized.size) == tuple(path.stat().st_size for path in pair)


def test_the_coarse_tensor_ranks_first(pair):
    first, second, *_ = calib.compare(*pair, feeds(rand(4, 8, n=16))).tensors
    assert first.name == "b" and first.added > 5 * second.added


def test_each_model_carries_its_own_state(save):
    case = CASES["carried_state"]()
    text = "g (float[1,8] x, float[1,8] state) => (float[1,8] next) { t = Add(x, state) next = Mul(t, k) }"
    leaky = save(build(text, k=np.float32(0.9)), "leaky.onnx")
    wanted, actual = Error(), np.zeros((1, 8), np.float32)
    for sample, total in zip(case.samples, case.truth["next"], strict=True):
        actual = (actual + sample["x"]) * np.float32(0.9)
        wanted.add(total, actual)
    result = calib.compare(save(case.model), leaky, case.samples, **case.options)
    assert result.outputs["next"].sqnr == pytest.approx(wanted.sqnr, abs=1e-3)


def test_a_large_mean_hides_no_error():
    error, [signal, noise] = Error(), rand(50, 1000, n=2)
    error.add(signal - 70, noise - 70)
    assert error.sqnr == pytest.approx(-3, abs=0.1) and error.cosine > 0.999


def test_nan_in_the_quantized_output_is_the_worst_error():
    error = Error()
    error.add(np.array([1.0, 2.0]), np.array([1.0, np.nan]))
    assert (error.sqnr, error.cosine) == (-np.inf, 0)


def test_another_model_is_refused(pair, example_model):
    with pytest.raises(calib.CalibError, match="input 'image'"):
        calib.compare(pair[0], example_model, feeds(rand(4, 8)))


def test_command(pair, cli, tmp_path):
    np.save(tmp_path / "x.npy", np.concatenate(rand(4, 8)))
    assert "Neg" in cli("compare", *pair, "x.npy").stdout
    same = json.loads(cli("compare", pair[0], pair[0], "x.npy", "--json").stdout)
    assert same["outputs"]["y"]["sqnr"] > 1000 and not any(tensor["added"] for tensor in same["tensors"])


def test_a_mean_near_zero_is_not_blamed(save):
    text = "g (float[4,8] x) => (float[4,1] y) {{ {} y = ReduceMean<axes=[1]>(a) }}"
    balanced = W - W.mean(1, keepdims=True) * 0.99
    reference = save(build(text.format("a = MatMul(x, w)"), w=balanced), "float.onnx")
    body = "wd = DequantizeLinear(w, step, zero) a = MatMul(x, wd)"
    stored = {"w": np.rint(balanced * 8).astype(np.int8), "step": np.float32(1 / 8), "zero": np.int8(0)}
    result = calib.compare(reference, save(build(text.format(body), **stored), "int8.onnx"), feeds(rand(4, 8)))
    tensors = {tensor.name: tensor for tensor in result.tensors}
    assert tensors["y"].sqnr < tensors["a"].sqnr - 10
    assert [tensor.name for tensor in result.tensors if tensor.added] == ["a"]
