"""The public names, and what they do with arguments of the wrong type."""

import gc
import inspect
import tempfile

import numpy as np
import onnx
import pytest
from cases import W, build, feeds, rand
from oracle import assert_identical

import calib
from calib.exec.graph import load

NAMES = [
    "CalibError",
    "Hook",
    "Key",
    "Recorder",
    "Stats",
    "TensorStats",
    "compare",
    "diff",
    "export",
    "load",
    "merge",
    "plan",
    "quantize",
    "record",
    "report",
]


def test_the_public_names():
    assert dir(calib) == NAMES
    for name in NAMES:
        assert getattr(calib, name).__name__ == name
        assert getattr(calib, name).__doc__


def matmul():
    return build("g (float[N,8] x) => (float[N,8] y) { y = MatMul(x, w) }", w=W)


@pytest.fixture
def calls(save, tmp_path):
    """Each public function and method, with its required arguments."""
    model, data, out = save(matmul()), feeds(rand(2, 8)), tmp_path / "out"
    stats = calib.record(model, data)
    recorder = calib.Recorder(model)
    return {
        "record": (calib.record, {"model": model, "data": data}),
        "compare": (calib.compare, {"model": model, "quantized": model, "data": data}),
        "quantize": (calib.quantize, {"model": model, "stats": stats, "out": out}),
        "quantize data": (calib.quantize, {"model": model, "stats": data, "out": out}),
        "plan": (calib.plan, {"model": model}),
        "load": (calib.load, {"path": out}),
        "diff": (calib.diff, {"a": stats, "b": stats}),
        "merge": (calib.merge, {"dumps": [stats]}),
        "report": (calib.report, {"stats": stats, "out": out}),
        "export": (calib.export, {"stats": stats, "to": "csv", "path": out}),
        "Recorder": (calib.Recorder, {"models": [model]}),
        "Recorder.session": (recorder.session, {}),
        "Recorder.save_inputs": (recorder.save_inputs, {"model": 0, "folder": out}),
        "Session.run": (recorder.session().run, {"output_names": None, "input_feed": data[0]}),
        "Stats.save": (stats.save, {"path": out}),
        "Stats.ranges": (stats.ranges, {}),
        "Stats.plot": (stats.plot, {}),
        "TensorStats.range": (stats["y"].range, {}),
        "TensorStats.plot": (stats["y"].plot, {}),
        "TensorStats.quantile": (stats["y"].quantile, {"q": 0.5}),
    }


@pytest.mark.parametrize("wrong", [object(), [object()], {"x": object()}, b"bytes"], ids=type)
def test_every_parameter_refuses_a_wrong_type(calls, wrong):
    escaped = []
    for label, (function, required) in calls.items():
        for name, parameter in inspect.signature(function).parameters.items():
            if parameter.kind == parameter.VAR_KEYWORD or name == "run_options":
                continue
            try:
                function(**required | {name: wrong})
                escaped.append(f"{label}({name}) was accepted")
            except calib.CalibError:
                pass
            except Exception as error:
                escaped.append(f"{label}({name}) raised {error!r}")
    assert not escaped


@pytest.mark.parametrize("wrong", [["x"], {}, slice(2), 0, ([0], 0, 0), calib.Key("dump", 0, 0, 0)], ids=repr)
def test_a_lookup_refuses_a_wrong_type(example_dump, wrong):
    stats = calib.load(example_dump)
    for holder in (stats, stats.ops):
        assert wrong not in holder
        with pytest.raises(calib.CalibError):
            holder[wrong]
    with pytest.raises(calib.CalibError, match=r"calib\.load"):
        calib.Stats(wrong)


def test_whatever_can_be_looked_up_is_in_the_stats(example_dump):
    stats = calib.load(example_dump)
    assert all(tensor.key in stats and tensor.name in stats for tensor in stats)
    assert calib.Key("ops", 0, 0, 999) not in stats


@pytest.mark.parametrize("name", ["overrides", "symmetric", "power_of_two", "bits"])
def test_range_options_refuse_a_wrong_type(example_dump, tmp_path, name):
    with pytest.raises(calib.CalibError, match=name):
        calib.export(example_dump, "csv", tmp_path / "ranges.csv", **{name: "false"})


def test_the_message_says_what_came_and_what_is_taken():
    with pytest.raises(calib.CalibError, match="record: `workers` takes an integer or None, not the str '2'"):
        calib.record("model.onnx", [], workers="2")


def test_numpy_scalars_and_other_containers_pass(save):
    options = {"workers": np.int64(1), "minmax_only": np.True_, "shard": [0, 2], "memory": 1e9, "providers": "cpu"}
    assert calib.record(save(matmul()), feeds(rand(2, 8)), custom_ops=iter([]), **options).samples == 2


@pytest.fixture
def temporary(tmp_path, monkeypatch):
    folder = tmp_path / "temporary"
    folder.mkdir()
    monkeypatch.setattr(tempfile, "tempdir", str(folder))
    return folder


@pytest.mark.parametrize("inline_bytes", [load.INLINE_BYTES, 0])
def test_a_model_in_memory_is_as_good_as_its_file(save, tmp_path, temporary, monkeypatch, inline_bytes):
    monkeypatch.setattr(load, "INLINE_BYTES", inline_bytes)
    proto = build("g (float[N,8] x) => (float[N,64] y) { y = MatMul(x, w) }", w=rand(8, 64)[0])
    data, before = feeds(rand(2, 8)), proto.SerializeToString()
    stats = calib.record(proto, data, out=tmp_path / "stats.h5")
    assert proto.SerializeToString() == before
    assert_identical(stats, calib.record(save(proto), data))
    assert [choice.tensor.name for choice in calib.plan(proto).choices] == ["x", "y"]
    assert calib.export(stats, "csv", tmp_path / "ranges.csv", for_model=proto).written == ["x", "y"]
    assert calib.quantize(proto, stats, tmp_path / "int8.onnx").layers
    assert calib.compare(proto, onnx.load(tmp_path / "int8.onnx"), data, top=0).samples == len(data)
    assert not list(temporary.iterdir())

    recorder = calib.Recorder([proto])
    np.testing.assert_allclose(recorder.session().run(None, data[0])[0], data[0]["x"] @ rand(8, 64)[0], atol=1e-5)
    del recorder
    gc.collect()
    assert not list(temporary.iterdir())


def test_a_model_in_memory_needs_its_weights(save):
    proto = onnx.load(save(matmul(), external=True), load_external_data=False)
    with pytest.raises(calib.CalibError, match="lacks the values of 'w'"):
        calib.plan(proto)
