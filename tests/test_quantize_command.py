"""`calib quantize MODEL DATA`: what it holds back, what it says, and which files it touches."""

import json
import re
from importlib.metadata import version
from pathlib import Path

import numpy as np
import onnx
import pytest
from calib_cli import progress
from cases import CASES, F, build, feeds, rand
from quant_cases import w
from quant_variants import layer_norm_spelled_out
from quantized import layers, outputs, sqnr, weights

import calib
from calib.merging import MissingShardsWarning

UINT8 = {"activations": "uint8"}
RELEASED = Path(__file__).parent / "data"
DENSE = "g (float[N,32] x) => (float[N,8] y) { h = Gemm(x, w) t = Tanh(h) y = Gemm(t, v) }"
SAMPLES = feeds(rand(8, 32, n=40))


@pytest.fixture
def model(save):
    return save(build(DENSE, w=w(32, 24), v=w(24, 8)))


@pytest.fixture
def out(tmp_path):
    return tmp_path / "int8.onnx"


def marked(count):
    """Samples that can be told apart in a dump: each one's largest value is 5 and a hundredth of its position."""
    arrays = [each.clip(-4, 4) for each in rand(8, 32, n=count)]
    for position, array in enumerate(arrays):
        array[0, 0] = 5 + position / 100
    return feeds(arrays)


def steady(wanted, actual):
    """A metric by which no change helps, so that the held-back samples have nothing to overrule."""
    return 0


def recorded_positions(dump):
    return {round((high - 5) * 100) for _, high in calib.load(dump)["x"].per_sample.tolist()}


# Held-back samples


@pytest.mark.parametrize("form", [list, iter])
@pytest.mark.parametrize("count", [2, 3, 9, 70])
def test_the_figure_is_that_of_the_samples_that_were_not_recorded(model, out, tmp_path, count, form):
    samples = marked(count)
    result = calib.quantize(model, form(samples), out, save_stats=tmp_path / "stats.h5", **UINT8)
    recorded = recorded_positions(tmp_path / "stats.h5")
    held = [sample for position, sample in enumerate(samples) if position not in recorded]
    assert result.measured.held_back and result.measured.scorecard.samples == len(held) <= len(recorded)
    assert f"Measured on {len(held)} held-back sample" in repr(result)
    assert result.measured.scorecard.sqnr == pytest.approx(sqnr(model, out, held), abs=0.8)


@pytest.mark.parametrize("form", [list, iter])
def test_a_single_sample_is_recorded_and_not_called_held_back(model, out, form):
    assert "Measured on 1 sample that helped to shape it" in repr(calib.quantize(model, form(SAMPLES[:1]), out))
    with pytest.raises(calib.CalibError, match="at least 2 samples"):
        calib.quantize(model, form(SAMPLES[:1]), out, search=True)


@pytest.mark.parametrize("count", [2, 3])
def test_a_search_on_very_few_samples(model, out, count):
    result = calib.quantize(model, SAMPLES[:count], out, search=True, **UINT8)
    assert (result.outcome.searched, result.outcome.held_back) == (count - 1, 1) and sqnr(model, out, SAMPLES) > 20


def test_no_samples_is_an_error(model, out):
    with pytest.raises(calib.CalibError):
        calib.quantize(model, iter([]), out)
    assert not out.exists()


def test_samples_that_shaped_the_model_are_never_called_held_back(model, out):
    stats = calib.record(model, SAMPLES[:20])
    for source, data in [(stats, SAMPLES[:20]), (SAMPLES[:3] * 8, None)]:
        assert "held-back" not in repr(calib.quantize(model, source, out, data=data, metric=steady))
    assert "held-back" not in repr(calib.quantize(model, stats, out, data=SAMPLES[20:23] * 6, metric=steady))
    assert "held-back" in repr(calib.quantize(model, stats, out, data=SAMPLES[20:], metric=steady))


def test_samples_that_were_recorded_in_other_batches_are_not_called_held_back(model, out, tmp_path):
    np.save(tmp_path / "x.npy", rand(64, 32)[0])
    stats = calib.record(model, tmp_path / "x.npy", batch_size=8)
    assert "held-back" not in repr(
        calib.quantize(model, stats, out, data=tmp_path / "x.npy", batch_size=1, metric=steady)
    )


def test_from_a_dump_alone_it_says_how_to_measure(model, out):
    result = calib.quantize(model, calib.record(model, SAMPLES), out)
    assert result.measured is None and re.search("not measured.*calib compare", repr(result))


@pytest.mark.parametrize("form", [list, iter])
def test_state_is_carried(save, out, form):
    text = """g (float[8,32] x, float[8,32] state) => (float[8,8] y, float[8,32] next) {
        m = MatMul(state, w) s = Add(m, x) next = Tanh(s) y = MatMul(next, v) }"""
    path, carry = save(build(text, w=w(32, 32), v=w(32, 8))), {"next": "state"}
    result = calib.quantize(path, form(SAMPLES), out, carry=carry, search=True, **UINT8)
    assert layers(out) == [("uint8", "int8")] * 2  # The state would be all zeros, and so float, were it not carried.
    state, streams = {each: np.zeros((8, 32), F) for each in (path, out)}, []
    for feed in SAMPLES[:8]:
        streams.append([outputs(each, [feed | {"state": state[each]}]) for each in state])
        state = {each: outputs(each, [feed | {"state": state[each]}], 1)[0].astype(F) for each in state}
    wanted, actual = np.swapaxes(streams, 0, 1)
    measured = 10 * np.log10(wanted.var() / np.square(actual - wanted).mean())
    assert measured > 25 and result.measured.scorecard.sqnr == pytest.approx(measured, abs=2)


def test_an_output_whose_shape_depends_on_the_data_does_not_void_the_search(save, out):
    text = """g (float[N,32] x) => (float[N,8] y, float[K,8] kept) { y = MatMul(x, w)
        s = ReduceMax <axes = [1], keepdims = 0> (y) c = Greater(s, one) kept = Compress <axis = 0> (y, c) }"""
    path, samples = save(build(text, w=w(32, 8), one=F(1))), feeds(rand(256, 32, n=24))
    result = calib.quantize(path, samples, out, search=True, **UINT8)
    assert any(outputs(path, [feed], 1).shape != outputs(out, [feed], 1).shape for feed in samples)
    assert result.share == 1 and result.outcome.after == pytest.approx(sqnr(path, out, samples), abs=3)


# Goals and repairs

SPIKED = """g (float[8,32] x) => (float[8,8] y) { a = MatMul(x, w) peak = ReduceMax <axes = [1]> (a)
    lift = Mul(peak, big) spiked = Add(a, lift) b = MatMul(spiked, u) y = MatMul(b, v) }"""


def test_a_broken_result_is_repaired(save, out):
    """The second layer's weights cancel a huge value in each row, which rounding does not."""
    path = save(build(SPIKED, w=w(32, 24), u=w(24, 24) - w(24, 24).mean(0), v=w(24, 8), big=F(300)))
    calib.quantize(path, calib.record(path, SAMPLES), out, skip="precision", **UINT8)
    assert sqnr(path, out, SAMPLES) < 10
    result = calib.quantize(path, SAMPLES, out, skip="precision", **UINT8)
    assert sqnr(path, out, feeds(rand(8, 32, seed=1))) > 14 and "was broken" in repr(result)
    assert [*result.floats.values()] == [["b"]] and result.measured.held_back


def test_a_result_that_cannot_be_repaired_is_an_error(save, out):
    path = save(build("g (float[8,32] x) => (float[8,8] y) { h = MatMul(x, w) y = Sin(h) }", w=w(32, 8) * 1000))
    with pytest.raises(calib.CalibError, match=r"cannot be repaired.*SQNR of only"):
        calib.quantize(path, SAMPLES, out, skip="precision")
    assert [*out.parent.iterdir()] == [path]


def test_samples_that_the_repair_needed_are_not_called_held_back(model, out):
    """The last sample, which is held back, is the only one beyond the recorded range."""
    samples = [{"x": feed["x"] / 100} for feed in SAMPLES[:3]] + SAMPLES[3:4]
    result = calib.quantize(model, samples, out, **UINT8)
    assert sqnr(model, out, samples[3:]) > 14 and "held-back" not in repr(result)


@pytest.fixture
def labelled(model, tmp_path):
    """Rows whose label is the float model's answer."""
    rows = rand(1000, 32)[0]
    np.savez(tmp_path / "rows.npz", x=rows, truth=outputs(model, feeds([rows]))[0].argmax(-1))
    return tmp_path / "rows.npz"


def test_max_drop(model, labelled, out):
    rows = np.load(labelled)

    def drop():
        return 100 * np.mean(outputs(out, feeds([rows["x"]]))[0].argmax(-1) != rows["truth"])

    coarse = {"method": "percentile", "percentile": 85, "labels": "truth", **UINT8}
    loose = calib.quantize(model, labelled, out, max_drop=50, **coarse)
    assert drop() > 5 and loose.share_in_8_bits == 1
    assert loose.measured.scorecard.accuracy.drop == pytest.approx(drop(), abs=5)
    tight = calib.quantize(model, labelled, out, max_drop=3, **coarse)
    assert drop() <= 3 and "to reach --max-drop" in repr(tight)
    with pytest.raises(calib.CalibError, match="needs labels"):
        calib.quantize(model, SAMPLES, out, max_drop=1)


def test_a_metric_gets_each_samples_label_and_name(model, labelled, out):
    rows, calls = np.load(labelled), []

    def metric(wanted, actual, names, labels):
        calls.append(len(names))
        assert [each["y"].argmax() for each in wanted] == labels and len(actual) == len(set(names)) == len(labels)
        assert [rows["truth"][int(re.findall(r"\d+", name)[-1])] for name in names] == labels
        return np.mean([each["y"].argmax() for each in actual] == np.array(labels))

    result = calib.quantize(model, labelled, out, metric=metric, labels="truth", limit=80, **UINT8)
    assert set(calls) == {result.outcome.searched, result.outcome.held_back} and 0.8 < result.outcome.after <= 1


# Choices


def test_overrides_and_json_from_the_command_line(cli, model, out, tmp_path):
    np.save(tmp_path / "x.npy", rand(64, 32)[0])
    overrides = "--override", "x=-2,6.16", "--override", "t=uint16"
    told = json.loads(cli("quantize", model, "x.npy", "-o", out, *overrides, "--json", "--save-stats", "s.h5").stdout)
    assert layers(out) == [("uint8", "int8"), ("uint16", "int8")] and calib.load(tmp_path / "s.h5").samples == 56
    stored, first = weights(out), next(node for node in onnx.load(out).graph.node if node.input[0] == "x")
    assert stored[first.input[1]] == pytest.approx(8.16 / 255, rel=0.01) and abs(stored[first.input[2]] - 62.5) < 1
    assert [(each["name"], each["input_encoding"]["type"]) for each in told["layers"]] == [
        ("h", "uint8"),
        ("y", "uint16"),
    ]
    assert {each["reason"] for each in told["tensors"]} == {"as asked"} and told["size"] == out.stat().st_size
    assert "PATTERN=VALUE" in cli("quantize", model, "x.npy", "-o", out, "--override", "x", status=2).stderr


def test_json_is_never_cut_short(save, out):
    lines = " ".join(f"t{i + 1} = MatMul(t{i}, w{i})" for i in range(12))
    matrices = {f"w{i}": w(32, 32, seed=i) for i in range(12)}
    path = save(build(f"g (float[8,32] t0) => (float[8,32] t12) {{ {lines} }}", **matrices))
    told = calib.quantize(path, rand(8, 32), out, include="t1").as_json()
    reasons = [(each["name"], each["reason"]) for each in json.loads(json.dumps(told, allow_nan=False))["layers"]]
    assert reasons[1:] == [(f"t{i}", "as asked") for i in range(2, 13)]


def test_an_override_to_float_keeps_the_weights_in_int8(model, out):
    result = calib.quantize(model, SAMPLES, out, overrides={"t": "float"}, **UINT8)
    assert layers(out) == [("uint8", "int8"), (None, None)] and result.weight_only == {"as asked": ["y"]}
    assert not any(each.dtype == F and each.size == 24 * 8 for each in weights(out).values())


def test_excluding_an_activation_that_is_no_layers_input(save, out):
    text = """g (float[1,4,8,8] x) => (float[1,4,4,4] y) {
        a = Conv(x, u) s = Transpose <perm = [0,1,3,2]> (a) p = Identity(s) r = Reshape(p, same) y = Conv(r, k) }"""
    path = save(build(text, k=w(4, 4, 3, 3), u=w(4, 4, 3, 3, seed=1), same=np.array([1, 4, 6, 6])))
    for exclude in ([], "s", "p"):
        result = calib.quantize(path, rand(1, 4, 8, 8), out, exclude=exclude, smooth=False, **UINT8)
        rounded = {node.input[0] for node in onnx.load(out).graph.node if node.op_type == "QuantizeLinear"}
        assert rounded == ({"x"} if exclude else {"x", "a", "r"}) and result.share == 1


@pytest.mark.parametrize("overrides", [{"typo": "float"}, {"x": "int4"}, {"x": (3, 1)}, {"x": "1,nan"}, {"x": 3}])
def test_a_bad_override_is_refused(model, out, overrides):
    with pytest.raises(calib.CalibError, match="override"):
        calib.quantize(model, SAMPLES, out, overrides=overrides)


def test_one_model_of_a_pipelines_dump(cli, save, out, tmp_path):
    """The two are the same model, and see values that differ a hundredfold."""
    text = "g (float[8,32] x) => (float[8,32] y) { y = MatMul(x, w) }"
    paths = [save(build(text, w=w(32, 32) * 100), name) for name in ("first.onnx", "second.onnx")]
    with calib.Recorder(paths) as recorder:
        for feed in SAMPLES:
            recorder.session(1).run(None, {"x": recorder.session(0).run(None, feed)[0]})
    stats = recorder.stats
    stats.save(tmp_path / "stats.h5")
    calib.quantize(paths[0], stats, out, which=0, **UINT8)
    assert sqnr(paths[0], out, SAMPLES) > 30
    cli("quantize", paths[1], "stats.h5", "-o", out, "--model", 1, "--activations", "uint8")
    assert sqnr(paths[1], out, feeds(outputs(paths[0], SAMPLES).astype(F))) > 30


# Dumps


@pytest.mark.parametrize("name", ["fashion", "if-branches", "mask-minus-inf"])
def test_a_released_dump_serves_and_says_what_was_skipped(save, example_model, example_data, out, name):
    if name == "fashion":
        path, samples = example_model, [{"image": np.load(example_data)["image"].astype(F)}]
    else:
        case = CASES[name.replace("-", "_")]()
        path, samples = save(case.model), case.samples
    result = calib.quantize(path, RELEASED / f"v1-{name}.h5", out, **UINT8)
    assert re.search("too old.*smoothing and bias correction were skipped", repr(result))
    assert not any(each.smoothed or each.bias_corrected for each in result.decisions)
    assert result.share_in_8_bits > 0.9 and sqnr(path, out, samples) > 20


def test_a_dump_of_some_tensors_leaves_the_other_inputs_in_float(model, out):
    result = calib.quantize(model, calib.record(model, SAMPLES, only="x"), out, **UINT8)
    assert layers(out) == [("uint8", "int8"), (None, None)] and re.search(
        r"(?s)not recorded.*without --only", repr(result)
    )
    assert sqnr(model, out, SAMPLES) > 30


def test_a_dump_that_lacks_shards_warns(model, out, tmp_path):
    np.save(tmp_path / "x.npy", rand(64, 32)[0])
    with pytest.warns(MissingShardsWarning):
        calib.quantize(model, calib.record(model, tmp_path / "x.npy", shard=(1, 2)), out)


@pytest.mark.parametrize("name", CASES)
def test_sensitivity_is_worked_out_for_any_model_that_records(save, name):
    """A recording hides any exception in working it out."""
    case = CASES[name]()
    if case.refusal is None:
        stats = calib.record(save(case.model, external=case.external), case.samples, **case.options)
        assert stats.dump.sensitivity is not None


# Files


def test_a_model_in_memory_gives_the_same_file(model, out):
    calib.quantize(model, SAMPLES, out, **UINT8)
    wanted, proto = out.read_bytes(), onnx.load(model)
    calib.quantize(proto, SAMPLES, out, **UINT8)
    assert out.read_bytes() == wanted and proto == onnx.load(model)


def test_the_same_bytes_under_any_hash_seed(cli, save, tmp_path, monkeypatch):
    written, (model, samples, _) = set(), layer_norm_spelled_out()
    np.save(tmp_path / "x.npy", [feed["x"] for feed in samples])
    for seed in "12":
        monkeypatch.setenv("PYTHONHASHSEED", seed)
        cli("quantize", save(model), "x.npy", "-o", "int8.onnx", "--search", "--activations", "uint8")
        written.add((tmp_path / "int8.onnx").read_bytes())
    assert len(written) == 1


def test_the_metadata_holds_the_settings_and_no_local_path(save, out, tmp_path):
    proto = build(DENSE, w=w(32, 24), v=w(24, 8))
    onnx.helper.set_model_props(proto, {"author": "someone"})
    rows, truth, classes = (tmp_path / name for name in ("x.npy", "truth.npy", "classes.txt"))
    np.save(rows, rand(64, 32)[0])
    np.save(truth, np.arange(64) % 8)
    classes.write_text("\n".join("abcdefgh"))
    calib.quantize(save(proto, external=True), rows, out, target="arm", exclude="h", labels=truth, classes=classes)
    metadata = {each.key: each.value for each in onnx.load(out).metadata_props}
    assert (metadata["author"], metadata["calib.version"]) == ("someone", version("onnx-calib"))
    assert json.loads(metadata["calib.settings"]).items() >= {"target": "arm", "exclude": ["h"]}.items()
    assert tmp_path.name.encode() not in out.read_bytes()


def test_only_an_earlier_result_is_replaced_unless_forced(model, save, out, tmp_path):
    data, notes, other = tmp_path / "data.npy", tmp_path / "notes.txt", save(onnx.load(model), "other.onnx")
    np.save(data, rand(16, 32)[0])
    notes.write_text("mine")
    before = {path: path.read_bytes() for path in tmp_path.iterdir()}
    for path in before:
        for place in ({"out": path}, {"out": out, "save_stats": path}, {"out": out, "report": path}):
            with pytest.raises(calib.CalibError, match="overwrite"):
                calib.quantize(model, data, force=path in (model, data), **place)
    with pytest.raises(calib.CalibError, match="a file of their own"):
        calib.quantize(model, data, out, save_stats=out)
    assert {path: path.read_bytes() for path in tmp_path.iterdir()} == before
    for force in (True, False):
        calib.quantize(model, data, other, force=force)
    assert onnx.load(other).producer_name == "calib"


# Progress


def test_each_stage_reports_its_progress(model, out):
    seen, counts = [], []
    calib.quantize(model, SAMPLES, out, search=True, status=seen.append, progress=lambda *now: counts.append(now))
    stages = [*dict.fromkeys(each.stage for each in seen)]
    assert stages[0] == "Recording" and stages[-1] == "Measuring" and "Fitting weights" in stages
    assert counts == [(each.done, each.total) for each in seen]
    assert all(total is None or 0 <= done <= total for done, total in counts)
    assert [each.done for each in seen if each.stage == "Recording" and each.done == each.total]


def test_a_piped_run_prints_its_progress_in_lines(model, out, monkeypatch, capsys):
    monkeypatch.setattr(progress, "LINE_SECONDS", 0)
    with progress.stages() as status:
        calib.quantize(model, SAMPLES, out, search=True, status=status)
    printed = capsys.readouterr()
    assert not printed.out and re.search(r"Recording: \d+ of \d+\n", printed.err)
    assert re.search(r"Fitting weights \(best so far \d+\.\d dB\)", printed.err)


def test_a_smoke_test_replaces_no_real_model(example_model, example_dump, tmp_path):
    out = tmp_path / "int8.onnx"
    for _ in range(2):
        calib.quantize(example_model, None, out, random=4)
    calib.quantize(example_model, example_dump, out)
    real = out.read_bytes()
    with pytest.raises(calib.CalibError, match="calibrated on real data"):
        calib.quantize(example_model, None, out, random=4)
    assert out.read_bytes() == real
    assert calib.quantize(example_model, None, out, random=4, force=True).random


def test_a_report_cannot_take_the_name_of_the_weights(example_model, example_dump, tmp_path):
    with pytest.raises(calib.CalibError, match="a file of their own"):
        calib.quantize(example_model, example_dump, tmp_path / "q.onnx", report=tmp_path / "q.onnx.data")


def test_a_range_method_has_ranges_to_choose(example_model, example_dump, tmp_path):
    result = calib.quantize(example_model, example_dump, tmp_path / "q.onnx", method="percentile")
    assert {each.mode for each in result.decisions} == {"integer"}
