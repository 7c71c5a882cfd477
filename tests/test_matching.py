"""The probe, and checking a model against a dump."""

import json
import pickle
import shutil

import brute_force
import cases
import numpy as np
import onnx
import onnxruntime
import pytest
import quantizer
from cases import F, W, build, rand

import calib
from calib.exec.match import matching
from calib.exec.stats import probe


def network(**changes):
    """With a normalization and a bias for an optimizer to fold, and a last channel that the Relu keeps dead."""
    text = """g (float[N,3,H,W] x) => (float[N,4,H,W] y) {
        c = Conv<pads=[1,1,1,1]>(x, k) n = BatchNormalization(c, gain, shift, shift, gain) p = Add(n, off) r = Relu(p)
        d = Conv(r, mix) b = Add(d, bias) i = Identity(b) y = Tanh(i) }"""
    weights = {
        "k": rand(4, 3, 3, 3)[0] / 4,
        "gain": np.array([1, 2, 0.5, 3], F),
        "shift": rand(4)[0],
        "off": np.array([0, 1, 0, -100], F).reshape(4, 1, 1),
        "mix": rand(4, 4, 1, 1)[1] / 4,
        "bias": rand(4, 1, 1)[2],
    }
    for name, (position, step) in changes.items():
        weights[name].flat[position] += step
    return build(text, **weights)


def optimized(path):
    """As the optimizing step of `quant_pre_process` leaves it."""
    options = onnxruntime.SessionOptions()
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_ENABLE_BASIC
    options.optimized_model_filepath = str(out := path.with_suffix(".opt.onnx"))
    onnxruntime.InferenceSession(path, options)
    return out


IMAGES = cases.feeds(rand(1, 3, 8, 8))


@pytest.fixture
def stats(save):
    return calib.record(save(network(), "recorded.onnx"), IMAGES)


def sources(stats, path):
    return {name: [t.name for t in tensors] for name, tensors in matching.match(stats.dump, path).tensors.items()}


def test_the_probe_summarizes_what_a_plain_run_gives(save, stats):
    draws = np.random.PCG64(0).random_raw(3 * 96 * 96) >> np.uint64(40)
    keep = brute_force.Keep()
    calib.record(save(network()), [{"x": (draws / 2**22 - 2).astype(F).reshape(1, 3, 96, 96)}], hooks=[keep])
    for tensor in stats:
        v = keep.values(tensor.name).astype(float)
        wanted = [v.size, v.min(), v.max(), v.mean(), np.sqrt(np.mean(v * v))]
        assert stats.dump.probe[tensor.row, :5] == pytest.approx(wanted, rel=1e-5, abs=1e-6)
    assert len(keep.arrays["x"]) == 1, "hooks see the user's samples alone"


def test_the_probe_depends_on_no_sample_shard_or_worker(save, stats):
    other = cases.feeds(rand(2, 3, 40, 24, seed=5))
    for options in ({"workers": 1}, {"workers": 3}, {"shard": "1/2"}, {"shard": "0/2", "minmax_only": True}):
        np.testing.assert_array_equal(calib.record(save(network()), other, **options).dump.probe, stats.dump.probe)


def test_a_resumed_run_has_the_same_probe(save, stats, tmp_path):
    np.save(tmp_path / "x.npy", np.concatenate(rand(1, 3, 8, 8, n=12)))
    arguments = save(network()), tmp_path / "x.npy"

    def stop(done, total):
        raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        calib.record(*arguments, out=tmp_path / "stats.h5", progress=stop)
    calib.record(*arguments, out=tmp_path / "stats.h5", resume=True)
    np.testing.assert_array_equal(calib.load(tmp_path / "stats.h5").dump.probe, stats.dump.probe)


def test_a_renamed_model_gets_the_ranges_under_its_names(save, stats, tmp_path, monkeypatch):
    assert stats.dump.probe is not None
    monkeypatch.setattr(probe, "summarize", None)
    path = save(onnx.compose.add_prefix(network(), "new/"), external=True)
    calib.export(stats, "quark", tmp_path / "out.json", for_model=path, overrides={"new/y": (0, 9)})
    wanted = {f"new/{t.name}": [[t.min], [t.max]] for t in stats} | {"new/y": [[0], [9]]}
    assert json.loads((tmp_path / "out.json").read_text())["tensors_range"] == wanted


@pytest.mark.parametrize("prefix", ["", "new/"])
def test_an_optimized_model_is_matched_by_value(save, stats, tmp_path, prefix):
    path = optimized(save(onnx.compose.add_prefix(network(), prefix)))
    assert len(onnx.load(path).graph.node) == 4
    feeds, keep = [{f"{prefix}x": feed["x"]} for feed in IMAGES], brute_force.Keep()
    calib.record(path, feeds, hooks=[keep])
    exported = calib.export(stats, "ort", tmp_path / "cache.json", for_model=path)
    assert (exported.written, exported.unmatched) == (list(keep.arrays), [])
    for name, ends in json.loads((tmp_path / "cache.json").read_text())["data"].items():
        wanted = [keep.values(name).min(), keep.values(name).max()]
        assert ends["lowest"]["data"] + ends["highest"]["data"] == pytest.approx(wanted, rel=1e-4)
    quantizer.run(quantizer.quantize(path, tmp_path / "cache.json"), feeds)


def test_a_later_opset_is_the_same_model(save, stats):
    model = network()
    model.opset_import[0].version = 22
    assert sources(stats, save(model)) == {t.name: [t.name] for t in stats}


@pytest.mark.parametrize(
    ("change", "first", "first_optimized"),
    [({"k": (5, 0.05)}, "c", "[pr]"), ({"bias": (1, 0.01)}, "b", "[bi]"), ({"mix": (3, 1e-6)}, "d", "[bi]")],
    ids=["folded kernel", "bias", "weight on a dead channel"],
)
def test_one_changed_weight_is_refused(save, stats, change, first, first_optimized):
    path = save(network(**change))
    for file, name in ((path, first), (optimized(path), first_optimized)):
        with pytest.raises(calib.CalibError, match=f"'{name}' is the first tensor that differs"):
            matching.match(stats.dump, file)


def test_an_embedding_row_that_the_probe_never_reads(save):
    def model(table):
        return build("g (int64[1,N] i) => (float[1,N,8] y) { e = Gather(t, i) c = Identity(e) y = Sin(c) }", t=table)

    stats = calib.record(save(model(W)), [{"i": np.array([[7, 2]])}])
    assert "y" in sources(stats, optimized(save(model(W))))
    with pytest.raises(calib.CalibError, match="first tensor that differs"):
        sources(stats, optimized(save(model(np.vstack([W[:7], -W[7:]])))))


def vector(body, **weights):
    return build(f"g (float[N,8] x) => (float[N,8] y) {{ {body} }}", **weights)


def test_new_steps_are_named_and_a_folded_scale_is_accepted(save, tmp_path):
    stats = calib.record(save(vector("a = Mul(x, k) y = MatMul(a, w)", k=F(3), w=W)), cases.feeds(rand(4, 8)))
    assert sources(stats, save(vector("y = MatMul(x, w)", w=3 * W))) == {"x": ["x"], "y": ["y"]}
    path = save(vector("new = MatMul(x, w) y = Mul(new, k)", k=F(3), w=W))
    with pytest.warns(UserWarning, match="no range for 'new'"):
        assert calib.export(stats, "ort", tmp_path / "cache.json", for_model=path) == (["x", "y"], [], ["new"])


@pytest.mark.parametrize(
    ("body", "first"),
    [("a = Abs(x) y = Sin(a)", "a"), ("p = Relu(x) q = Cos(p) y = Neg(q)", "q"), ("a = Relu(x) y = Tanh(a)", "y")],
)
def test_another_computation_is_refused(save, body, first):
    stats = calib.record(save(vector("a = Relu(x) y = Sin(a)")), cases.feeds(rand(4, 8)))
    with pytest.raises(calib.CalibError, match=f"'{first}' is the first tensor that differs"):
        sources(stats, save(vector(body)))


def test_only_fingerprints_serve_where_no_synthetic_input_runs(save):
    def model(last):
        return build(f"g (float[N,M] x) => (float[7,11] y) {{ r = Reshape(x, s) {last} }}", s=np.array([7, 11]))

    stats = calib.record(save(model("y = Neg(r)")), cases.feeds(rand(1, 77)))
    assert np.isnan(stats.dump.probe[:, :5]).all()
    assert sources(stats, save(onnx.compose.add_prefix(model("y = Neg(r)"), "_")))["_y"] == ["y"]
    with pytest.raises(calib.CalibError, match=r"'z'.*no synthetic input"):
        sources(stats, save(model("z = Sub(r, r) y = Sub(z, r)")))


def test_a_loop_that_made_up_data_never_ends(save):
    text = """g (float x) => (float y) { go = Less(x, ten) y = Loop("", go, x) <
        body = b (int64 i, bool c, float v) => (bool on, float o) { o = Min(v, ten) on = Less(o, ten) }> }"""
    assert calib.record(save(build(text, ten=F(10))), [{"x": np.array(11, F)}])["y"].max == 11


def test_a_random_model_has_one_probe(save):
    path = save(vector("n = RandomNormalLike(x) y = Add(x, n)"))
    np.testing.assert_array_equal(*(calib.record(path, cases.feeds(rand(4, 8))).dump.probe for _ in range(2)))


@pytest.mark.parametrize("name", ["if_branches", "loop_body", "local_function", "mask_lowest", "float16_wide"])
def test_shared_cases_outlast_the_optimizer(save, name):
    case = cases.CASES[name]()
    path = save(case.model)
    assert sources(calib.record(path, case.samples), optimized(path))["y"] == ["y"]


def test_the_command_refuses_and_writes_nothing(save, stats, cli, tmp_path):
    stats.save(tmp_path / "stats.h5")
    result = cli("export", "stats.h5", "--to", "ort", "-o", "c.json", "--for", save(network(k=(0, 1))), status=1)
    assert "'c' is the first tensor that differs" in result.stderr
    assert not (tmp_path / "c.json").exists()


@pytest.mark.parametrize("operator", ["Add", "Sub"])
def test_inputs_that_changed_places_keep_their_ranges(save, operator):
    ab, ba = (
        build(f"g (float[8] {p}, float[8] {q}) => (float[8] y) {{ y = {operator}(a, b) }}") for p, q in ("ab", "ba")
    )
    stats = calib.record(save(ab, "ab.onnx"), [{"a": x, "b": x * 100} for x in rand(8)])
    pairs = matching.match(stats.dump, save(ba)).pairs
    assert [(info.name, info.key.position, t.name) for info, [t] in pairs[:2]] == [("a", 1, "a"), ("b", 0, "b")]


@pytest.mark.parametrize("other", ["q = Exp(x)", "q = LeakyRelu<alpha=-3.0>(x)", "t = LeakyRelu(x) q = Exp(t)"])
@pytest.mark.parametrize("roles", [("then", "else"), ("else", "then")])
def test_a_change_in_either_branch_is_refused(save, other, roles):
    text = """g (float[8] x, bool c) => (float[8] y) { y = If(c) <
        %s_branch = a () => (float[8] r) { r = Neg(x) }, %s_branch = b () => (float[8] q) { %s }> }"""
    recorded = save(build(text % (*roles, "q = LeakyRelu(x)")), "recorded.onnx")
    stats = calib.record(recorded, [{"x": W[0], "c": np.array(False)}])
    with pytest.raises(calib.CalibError, match="'q' is the first"):
        matching.match(stats.dump, save(build(text % (*roles, other))))


@pytest.mark.parametrize(
    ("before", "after"),
    [
        ("t = Clip<min=0.0, max=6.0>(x) y = Neg(t)", "t = Relu(x) y = Neg(t)"),
        ("t = Clip<max=6.0>(x) y = Neg(t)", "t = Clip<max=60.0>(x) y = Neg(t)"),
        ("t = Clip<max=6.0>(x) y = Neg(t)", "y = Neg(x)"),
        ("y = Neg(x)", "t = Clip<max=6.0>(x) y = Neg(t)"),
    ],
)
def test_a_bound_that_the_probe_never_reaches(save, before, after):
    before, after = (build(f"g (float[8] x) => (float[8] y) {{ {body} }}", opset=10) for body in (before, after))
    stats = calib.record(save(before, "recorded.onnx"), cases.feeds(rand(8)))
    assert sources(stats, save(onnx.version_converter.convert_version(before, 13)))["y"] == ["y"]
    with pytest.raises(calib.CalibError, match="'t' is the first"):
        matching.match(stats.dump, save(after))


def test_a_dropout_that_is_switched_off_is_not_random(save):
    text = "g (float[4,8] x) => (float[4,8] y) { t = MatMul(x, w) u = Add(t, v) y = Dropout(u, ratio, training) }"
    path = save(build(text, w=W, v=W[0], ratio=F(0.5), training=False))
    assert not matching.match(calib.record(path, cases.feeds(rand(4, 8))).dump, optimized(path)).unmatched


def test_a_recording_in_memory_outlives_its_model(save, tmp_path):
    samples = cases.feeds(rand(1, 3, 8, 8))
    for external in (False, True):
        folder = tmp_path / str(external)
        folder.mkdir()
        path = folder / "model.onnx"
        weights = {"k": rand(32, 3, 3, 3)[0]}
        model = build("g (float[N,3,H,W] x) => (float[N,32,H,W] y) { c = Conv(x, k) y = Tanh(c) }", **weights)
        onnx.save(model, path, save_as_external_data=external)
        stats = calib.record(path, samples)
        calib.record(path, samples, out=tmp_path / "stats.h5", memory="1G")
        shutil.rmtree(folder)
        for memory in ("2M", "3M"):  # Pushes its plan out of the cache.
            calib.record(save(network()), samples, memory=memory)
        late, saved = pickle.loads(pickle.dumps(stats.dump)), calib.load(tmp_path / "stats.h5").dump
        assert np.isfinite(late.probe).all()
        np.testing.assert_array_equal(late.probe, saved.probe)
        np.testing.assert_array_equal(late.sensitivity.gain, saved.sensitivity.gain)
