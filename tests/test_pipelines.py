"""Packages, `calib.Recorder`, carried state and hooks."""

import json
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import onnxruntime
import pytest
from cases import CASES, W, build, feeds, rand
from oracle import assert_holds, assert_identical

import calib

F = np.float32
XS = rand(4, 8)
FIRST = "g (float[N,8] x) => (float[N,8] y) { y = MatMul(x, w) }"
SECOND = "g (float[N,8] a, float[N,8] x) => (float[N,8] y, float[N,8] z) { y = Sub(a, x) z = Relu(y) }"
STATEFUL = """g (float[B,8] x, float[?,8] state, int64 rate) => (float[B,8] next) {
    k = Cast<to=1>(rate) s = Mul(x, k) next = Add(s, state) }"""


@pytest.fixture
def models(save):
    return [save(build(FIRST, w=W), "first.onnx"), save(build(SECOND), "second.onnx")]


def package(folder, **manifest):
    (folder / "metadata").mkdir(exist_ok=True)
    content = {"models": ["first.onnx", "second.onnx"], "model-connect": [{"from": "0:0:0", "to": ["1:0:0"]}]}
    (folder / "metadata" / "MANIFEST").write_text(json.dumps(content | manifest), "utf-8-sig")
    return folder


def test_a_package_records_into_one_dump(models, tmp_path):
    by_name = calib.record(package(tmp_path), [{"0:0:0": x, "1:0:1": x * 2} for x in XS])
    assert_holds([by_name.inputs[1, 0, 0]], [x @ W for x in XS])
    assert_holds([by_name.outputs[1, 0, 0]], [x @ W - x * 2 for x in XS])
    ordered = package(tmp_path, **{"pkg-inputs": ["1:0:1", "0:0:0"]})
    assert_identical(calib.record(ordered, [(x * 2, x) for x in XS]), by_name)


@pytest.mark.parametrize(
    ("manifest", "words"),
    [
        ({"model-connect": [{"from": "1:0:0", "to": ["0:0:0"]}]}, "later models"),
        ({"model-connect": [{"from": "0:0:5", "to": ["1:0:0"]}]}, "no such output"),
        ({"model-connect": [{"from": "0:0:0", "to": ["1:0:0", "1:0:0"]}]}, "twice"),
        ({"pkg-inputs": ["first"]}, "model:0:io"),
        ({"models": "first.onnx"}, "must list"),
    ],
)
def test_a_wrong_manifest(models, tmp_path, manifest, words):
    with pytest.raises(calib.CalibError, match=words):
        calib.plan(package(tmp_path, **manifest))


def test_a_session_stands_in_for_onnx_runtime(models):
    real = onnxruntime.InferenceSession(models[1])
    with calib.Recorder(models) as recorder:
        session = recorder.session(1)
        for describe in ("get_inputs", "get_outputs"):
            ours, theirs = ([(a.name, a.type, a.shape) for a in getattr(s, describe)()] for s in (session, real))
            assert ours == theirs
        for field, value in vars(session.get_modelmeta()).items():
            assert value == getattr(real.get_modelmeta(), field)
        for x in XS:
            feed = {"a": recorder.session(0).run(["y"], {"x": x})[0], "x": x}
            np.testing.assert_array_equal(session.run(["z", "y"], feed), real.run(["z", "y"], feed))
    assert recorder.stats.samples == 8
    assert_holds([recorder.stats["z"]], [np.maximum(x @ W - x, 0) for x in XS])
    assert np.isnan(recorder.stats["z"].per_sample[::2]).all()
    with pytest.raises(calib.CalibError, match="has ended"):
        session.run(None, feed)


def test_a_failed_run_leaves_no_trace(models):
    recorder = calib.Recorder(models[1], memory=1)
    with pytest.raises(calib.CalibError, match="Sub"):
        recorder.session().run(None, {"a": XS[0] * 99, "x": XS[0][:3]})
    recorder.session().run(None, {"a": XS[0], "x": XS[1]})
    assert_holds([recorder.stats["a"]], XS[:1])


def test_sessions_are_safe_across_threads(models):
    xs, recorder = rand(64, 8, n=200), calib.Recorder(models[:1])
    with ThreadPoolExecutor(8) as pool:
        results = list(pool.map(lambda x: recorder.session(0).run(None, {"x": x})[0], xs))
    np.testing.assert_allclose(results, [x @ W for x in xs], atol=1e-5)
    assert_holds([recorder.stats["y"]], results)
    assert recorder.stats.dump.samples.index.tolist() == list(range(200))


@pytest.mark.parametrize("workers", [1, 4])
def test_a_supplied_state_starts_a_sequence(save, workers):
    xs, wanted, samples = rand(2, 8, n=300), [], []
    for position, x in enumerate(xs):
        starts = position in (7, 8, 150)
        samples.append({"x": x, "state": W[:2]} if starts else {"x": x})
        wanted.append(x * 3 + (W[:2] if starts else wanted[-1] if wanted else 0))
    stats = calib.record(save(build(STATEFUL)), samples, carry={"next": "state"}, set={"rate": 3}, workers=workers)
    np.testing.assert_allclose(stats["next"].per_sample, [(w.min(), w.max()) for w in wanted], rtol=1e-5)


def test_carry_and_set_on_the_command_line(save, cli, tmp_path):
    np.save(tmp_path / "x.npy", np.ones((5, 8), F))
    np.save(tmp_path / "first.npy", np.full((1, 8), 10, F))
    record = ("record", save(build(STATEFUL)), "x.npy", "-o", "s.h5", "--carry", "next=state", "--set", "rate=2")
    for first in ("10", "first.npy"):
        cli(*record, "--set", f"state={first}")
        assert calib.load(tmp_path / "s.h5")["next"].per_sample[:, 0].tolist() == [12, 14, 16, 18, 20]
    assert "'x', 'state', 'rate'" in cli(*record, "--set", "sr=1", status=1).stderr
    cli(*record, "--set", "state", status=2)


class Listening:
    def __init__(self):
        self.events, self.arrays = [], {}

    def begin_sample(self, index):
        self.events.append(("begin", index))

    def tensor(self, key, name, array):
        assert not array.flags.writeable and threading.current_thread() is threading.main_thread()
        self.arrays.setdefault(key, []).append(array.copy())

    def end_sample(self, index):
        self.events.append(("end", index))


@pytest.mark.parametrize("name", ["local_function", "loop_body", "sequence", "bfloat16_inside", "initializer_as_input"])
def test_hooks_see_every_tensor_in_order(save, name):
    case, hook = CASES[name](), Listening()
    stats = calib.record(save(case.model), case.samples, hooks=[hook], workers=4)
    assert hook.events == [(event, index) for index in range(stats.samples) for event in ("begin", "end")]
    assert hook.arrays.keys() == {tensor.key for tensor in stats}
    for tensor in stats:
        assert_holds([tensor], hook.arrays[tensor.key], rel=0)


def test_an_error_in_a_hook_reaches_the_caller(models):
    hook = Listening()
    hook.tensor = lambda key, name, array: 1 / 0
    with pytest.raises(ZeroDivisionError):
        calib.record(models[0], feeds(XS), hooks=[hook])


def test_a_carried_input_starts_from_its_initializer(save):
    model = build("g (float[4,8] x, float[4,8] state) => (float[4,8] next) { next = Add(x, state) }", state=W[:4])
    assert_holds([calib.record(save(model), feeds(XS), carry={"next": "state"})["next"]], np.cumsum(XS, 0) + W[:4])


def test_a_session_gives_the_shape_of_an_optional(save):
    path = save(build("g (optional(float[N,8]) x) => (float[N,8] y) { y = OptionalGetElement(x) }"))
    assert (
        calib.Recorder(path).session().get_inputs()[0].shape == onnxruntime.InferenceSession(path).get_inputs()[0].shape
    )
