"""`compare` blames what harms the outputs, in models from any quantizer."""

import numpy as np
import pytest
from cases import F, build, feeds, rand
from onnxruntime import quantization

import calib
from calib.comparison import blame


def weights(seed, rows=16, columns=16):
    return (np.random.default_rng(seed).normal(size=(rows, columns)) / np.sqrt(rows)).astype(F)


def rounded(name, scale):
    return f"{name}q = QuantizeLinear({name}, {scale}, zero) {name}d = DequantizeLinear({name}q, {scale}, zero)"


def noise(wanted, actual):
    return np.square(actual - wanted).sum() / np.square(wanted - wanted.mean(-1, keepdims=True)).sum()


X = rand(32, 16)


@pytest.fixture
def ranking(save):
    def rank(ours, theirs, constants, inputs="float[N,16] x", samples=None, **options):
        text = f"g ({inputs}) => (float[N,16] y) {{{{ {{}} }}}}"
        constants = {"zero": np.uint8(128), **constants}
        paths = [save(build(text.format(body), **constants), f"{at}.onnx") for at, body in enumerate((ours, theirs))]
        result = calib.compare(*paths, samples or feeds(X), **options)
        assert not result.notes
        return result.tensors

    return rank


def test_a_fine_rounding_that_is_amplified_outranks_a_coarse_one_that_fades(ranking):
    """One wide channel of `a` hides the others' error. `b` is rounded badly, and hardly reaches the output."""
    wide, narrow = np.eye(16, dtype=F), np.eye(16, dtype=F)
    wide[0, 0], narrow[0, 0] = 30, 1 / 30
    body = "a = MatMul(x, wide) {} p = MatMul(a{d}, narrow) b = Neg(x) {} q = Mul(b{d}, faint) y = Add(p, q)"
    constants = {"wide": wide, "narrow": narrow, "faint": F(0.01), "one": F(1), "two": F(2)}
    a, b = ranking(body.format("", "", d=""), body.format(rounded("a", "one"), rounded("b", "two"), d="d"), constants)
    assert (a.name, a.cause, b.name) == ("a", "activation", "b")
    x = np.concatenate(X)
    wanted = x @ wide @ narrow - x / 100
    assert a.added == pytest.approx(noise(wanted, np.rint(x @ wide) @ narrow - x / 100), rel=1e-3)
    assert b.added == pytest.approx(noise(wanted, x @ wide @ narrow - np.rint(x / 2) / 50), rel=1e-3)
    assert a.without == pytest.approx(b.sqnr) and b.without == np.inf and a.local_sqnr > b.local_sqnr


def test_neighbours_that_fail_together_are_both_blamed(ranking):
    """With the same grid twice, restoring either one gains nothing."""
    theirs = f"{rounded('x', 'fine')} a = Abs(xd) {rounded('a', 'one')} b = Neg(ad) {rounded('b', 'one')} y = Neg(bd)"
    found = ranking("a = Abs(x) b = Neg(a) y = Neg(b)", theirs, {"one": F(1), "fine": F(0.05)})
    assert {t.name for t in found[:2]} == {"a", "b"} and found[0].without < 10 < 25 < found[1].without


FORMS = {
    "dequantized": "v = DequantizeLinear(q, step) b = MatMul(a, v)",
    "cast": "c = Cast<to=1>(q) v = Mul(c, step) b = MatMul(a, v)",
    "dynamic": "i, s, z = DynamicQuantizeLinear(a) m = MatMulInteger(i, q, z) c = Cast<to=1>(m) t = Mul(s, step) "
    "b = Mul(c, t)",
    "smoothed": f"h = Mul(a, step) {rounded('h', 'fine')} v = Cast<to=1>(q) b = MatMul(hd, v)",
    "rounded in float": "b = MatMul(a, coarse)",
}


@pytest.mark.parametrize("form", FORMS)
def test_weights_in_any_form_are_blamed_on_their_layer(ranking, form):
    w, integers = weights(1), np.rint(weights(1) * 4)
    constants = {"w": w, "u": weights(2), "q": integers.astype(np.int8), "step": F(0.25), "coarse": integers / 4}
    body = "a = MatMul(x, u) {} y = MatMul(b, u)"
    [found] = ranking(body.format("b = MatMul(a, w)"), body.format(FORMS[form]), constants | {"fine": F(0.01)})
    a, u = np.concatenate(X) @ weights(2), weights(2)
    assert (found.name, found.cause) == ("b", "layer")
    assert found.added == pytest.approx(noise(a @ w @ u, a @ integers / 4 @ u), rel=0.03)


@pytest.mark.parametrize("name", ["a", "r"])
def test_a_relu_that_the_range_replaced_is_no_error(ranking, name):
    theirs = f"{name} = MatMul(x, w) q = QuantizeLinear({name}, fine) d = DequantizeLinear(q, fine) y = MatMul(d, w)"
    [found] = ranking("a = MatMul(x, w) r = Relu(a) y = MatMul(r, w)", theirs, {"w": weights(1), "fine": F(0.02)})
    assert found.name == "r" and found.sqnr > 35


def test_a_tensor_rescaled_under_its_old_name_is_not_taken_for_the_old_one(ranking):
    w = weights(1)
    constants = {"w": w, "large": w * 8, "small": np.round(w, 2) / 8}
    found = ranking("a = MatMul(x, w) y = MatMul(a, w)", "a = MatMul(x, large) y = MatMul(a, small)", constants)
    assert [(t.name, t.together) for t in found] == [("a", ("y",)), ("y", ("a",))] and found[0].sqnr > 30


def test_blame_reaches_into_the_branch_that_is_taken(ranking):
    body = """y = If(c) <then_branch = t () => (float[N,16] p) {{ a = Abs(x) {} p = Neg({}) }},
                         else_branch = e () => (float[N,16] n) {{ n = Neg(x) }}>"""
    samples = [{"x": x, "c": np.array(at > 0)} for at, x in enumerate(X)]
    theirs = body.format(rounded("a", "one"), "ad")
    [found] = ranking(body.format("", "a"), theirs, {"one": F(1)}, "float[N,16] x, bool c", samples)
    x = np.abs(np.concatenate(X[1:]))
    assert found.name == "a" and found.added == pytest.approx(noise(x, np.rint(x)), rel=1e-3)


def test_a_small_budget_still_finds_the_few_that_matter(ranking, monkeypatch):
    """200 roundings, of which three are coarse, in under 60 runs."""
    monkeypatch.setattr(blame, "WORK", 1)
    runs, run = [], blame.Hybrid.run
    monkeypatch.setattr(blame.Hybrid, "run", lambda *arguments: runs.append(1) or run(*arguments))
    scales = {17: "s1", 101: "s2", 180: "s3"}
    ours = "t0 = Neg(x) " + " ".join(f"t{n + 1} = Neg(t{n})" for n in range(200)) + " y = Neg(t200)"
    steps = (f"{rounded(f't{n}', scales.get(n, f'fine{n % 2}'))} t{n + 1} = Neg(t{n}d)" for n in range(200))
    constants = {"s1": F(0.3), "s2": F(0.9), "s3": F(0.5), "fine0": F(0.03), "fine1": F(0.04)}
    found = ranking(ours, f"t0 = Neg(x) {' '.join(steps)} y = Neg(t200)", constants, top=3)
    assert [(t.name, t.measured) for t in found[:3]] == [("t101", True), ("t180", True), ("t17", True)]
    assert len(found) == 200 and len(runs) < 60


def test_a_model_from_onnx_runtimes_quantizer(save, tmp_path):
    """Excluding the layers around the blamed tensor from that quantizer repairs the model."""
    sizes = np.where(np.arange(16), 1, 300).astype(F)
    text = """g (float[N,16] x) => (float[N,16] y) {
        a = MatMul(x, w1) b = Relu(a) c = MatMul(b, w2) d = Div(c, sizes)
        e = MatMul(d, w3) f = Relu(e) y = MatMul(f, w1) }"""
    model = build(text, w1=weights(1), w2=weights(2) * sizes, w3=weights(3), sizes=sizes)
    for node in model.graph.node:
        node.name = f"to_{node.output[0]}"
    path, out = save(model), tmp_path / "int8.onnx"

    def quantize(*excluded):
        reader, samples = quantization.CalibrationDataReader, iter(feeds(X))
        data = type("Reader", (reader,), {"get_next": lambda self: next(samples, None)})()
        quantization.quantize_static(path, out, data, per_channel=True, reduce_range=True, nodes_to_exclude=excluded)
        return calib.compare(path, out, feeds(X))

    before = quantize()
    assert before.tensors[0].name == "c" and before.sqnr < 10
    assert quantize("to_c").sqnr == pytest.approx(before.tensors[0].without, abs=2) and before.tensors[0].without > 25
