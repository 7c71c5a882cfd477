"""Recording just some tensors."""

import csv

import numpy as np
import onnx
import pytest
from cases import W, build, feeds, rand
from oracle import assert_channels, assert_holds

import calib

LOOP = """g (float[4,8] x) => (float[4,8] y) {
    relu = Relu(x)
    y = Loop(three, "", relu) <body = b (int64 i, bool go, float[4,8] h) => (bool on, float[4,8] next) {
        on = Identity(go) squashed = Tanh(h) next = MatMul(squashed, w) }> }"""


def squashed(x):
    h = np.maximum(x, 0)
    for _ in range(3):
        yield np.tanh(h)
        h = np.tanh(h) @ W


@pytest.fixture
def model(save):
    return save(build(LOOP, three=3, w=W))


@pytest.mark.parametrize(
    ("only", "names"),
    [("relu", ["relu"]), (["Tanh", "r?l*"], ["relu", "squashed"]), ({"x", "rel*", "Tanh", "next"}, ["x", "next"])],
)
def test_the_rest_is_skipped_with_the_reason(model, only, names):
    stats, everything = calib.record(model, feeds(rand(4, 8)), only=only), calib.record(model, feeds(rand(4, 8)))
    assert [tensor.name for tensor in stats] == names
    assert {t.name for t in stats.skipped if "--only" in t.skipped} == {t.name for t in everything} - set(names)
    for tensor in stats:
        np.testing.assert_allclose(tensor.per_sample, everything[tensor.name].per_sample, rtol=1e-5)
    assert [c.tensor.name for c in calib.plan(model, only=only).choices if c.how == "tap"] == names


def test_hooks_see_only_those_in_bodies_too(model):
    class Keeper:
        def __init__(self):
            self.seen = []

        def begin_sample(self, index): ...
        def end_sample(self, index): ...
        def tensor(self, key, name, array):
            self.seen.append((name, array.copy()))

    keeper, xs = Keeper(), rand(4, 8)
    stats = calib.record(model, feeds(xs), only={"squashed"}, hooks=[keeper], memory=1000)
    truth = [value for x in xs for value in squashed(x)]
    assert [name for name, _ in keeper.seen] == ["squashed"] * len(truth)
    np.testing.assert_allclose([array for _, array in keeper.seen], truth, atol=1e-4)
    assert_holds([stats["squashed"]], truth, rel=1e-4)
    assert_channels(stats["squashed"], truth, rel=1e-4)


@pytest.mark.parametrize("only", ["Relu*", ["relu", "go"], [], {"Relu"}, set()])
def test_a_pattern_that_picks_nothing_is_refused(model, only):
    with pytest.raises(calib.CalibError, match=r"matches no float tensor|is empty"):
        calib.record(model, feeds(rand(4, 8)), only=only)


def test_sorting_by_harm_names_the_flag_that_rules_it_out(model, cli, tmp_path):
    calib.record(model, feeds(rand(4, 8)), only="relu", out=tmp_path / "stats.h5")
    assert "without --only" in cli("show", "stats.h5", "--sort", "harm", status=1).stderr


def test_dumps_of_other_tensors_do_not_merge(model):
    parts = [calib.record(model, feeds(rand(4, 8)), only=name, shard=(i, 2)) for i, name in enumerate(["x", "y"])]
    with pytest.raises(calib.CalibError, match="--only"):
        calib.merge(parts)


def test_command_line_and_export_to_a_resaved_model(cli, tmp_path, example_model, example_data):
    told = cli("record", example_model, example_data, "--limit", 2, "--only", "Conv", "--only", "log*").stdout
    proto = onnx.load(example_model)
    names = {node.output[0] for node in proto.graph.node if node.op_type == "Conv"} | {"logits"}
    assert f"Recorded {len(names)} tensors" in told
    proto.doc_string = "another file, and the same function"
    onnx.save(proto, tmp_path / "resaved.onnx")
    cli("export", "stats.h5", "--to", "csv", "--for", "resaved.onnx", "-o", "ranges.csv")
    rows = csv.DictReader((tmp_path / "ranges.csv").read_text().splitlines())
    assert {row["name"] for row in rows if row["max"]} == names


def test_an_empty_fixed_value_keeps_its_shape(save, tmp_path):
    path = save(build("g (float[1,3,T,D] x, float[1,3,P,D] past) => (float[] y) { y = Concat<axis=2>(past, x) }"))
    data = feeds(rand(1, 3, 2, 64))
    calib.record(path, data, set={"past": np.zeros((1, 3, 0, 64), np.float32)}, out=tmp_path / "stats.h5")
    again = calib.record(path, data, set=calib.load(tmp_path / "stats.h5").dump.fixed_inputs)
    assert again.dump.shapes["past"].greatest == (1, 3, 0, 64)


def test_an_empty_value_as_nested_lists_takes_the_models_last_axes(save):
    path = save(build("g (float[1,3,T,64] x, float[1,3,P,64] past) => (float[] y) { y = Concat<axis=2>(past, x) }"))
    stats = calib.record(path, feeds(rand(1, 3, 2, 64, n=1)), set={"past": [[[], [], []]]})
    assert stats["y"].count == 3 * 2 * 64
