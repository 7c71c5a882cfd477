"""Each format, read back by ONNX Runtime or by hand."""

import csv
import json
import struct
import warnings
from itertools import pairwise

import cases
import h5py
import numpy as np
import onnx
import pytest
import quantizer
from onnxruntime.quantization import CalibrationDataReader, quantize_static

import calib
from calib.io.exports import FORMATS
from calib.merging import MissingShardsWarning


class Reader(CalibrationDataReader):
    def __init__(self, feeds):
        self.feeds = iter(feeds)

    def get_next(self):
        return next(self.feeds, None)


@pytest.fixture
def record(save):
    def run(case):
        return calib.record(save(case.model, external=case.external), case.samples, **case.options)

    return run


@pytest.fixture
def simple(record):
    """x is in [-1, 3], t in [-2, 6] and y in [-6, 2]."""
    return record(cases.doubler([np.array([[-1, 0]], "f4"), np.array([[2, 3]], "f4")]))


@pytest.fixture
def written(tmp_path):
    def text(stats, form, **options):
        calib.export(stats, form, tmp_path / "out", **options)
        return (tmp_path / "out").read_bytes().decode()

    return text


def test_onnx_runtime_gives_the_scales_of_its_own_calibration(example_model, example_data, tmp_path):
    with np.load(example_data) as file:
        [(name, images)] = file.items()
    feeds = [{name: image[None]} for image in images[:16]]
    calib.export(calib.record(example_model, feeds), "ort", tmp_path / "cache.json")
    quantize_static(example_model, tmp_path / "plain.onnx", Reader(feeds))
    ours = quantizer.weights(quantizer.quantize(example_model, tmp_path / "cache.json"))
    plain = quantizer.weights(tmp_path / "plain.onnx")
    assert ours.keys() == plain.keys()
    for name in (name for name in plain if name.endswith(("_scale", "_zero_point"))):
        np.testing.assert_allclose(ours[name], plain[name], 1e-5, err_msg=name)


def test_onnx_runtime_quantizes_a_float16_model(save, tmp_path):
    case = cases.doubler([x.astype("f2") for x in cases.rand(4, 8)], dtype="float16", opset=21, ir=10)
    path = save(case.model)
    calib.export(calib.record(path, case.samples), "ort", tmp_path / "cache.json")
    quantized = quantizer.quantize(path, tmp_path / "cache.json", op_types_to_quantize=["Add"])
    np.testing.assert_allclose(quantizer.run(quantized, case.samples), case.truth["y"], atol=0.06)


def test_tensorrt(simple, written):
    lines = [f"{name}: {struct.pack('>f', end / 127).hex()}" for name, end in (("x", 3), ("t", 6), ("y", 6))]
    assert written(simple, "tensorrt").splitlines() == ["TRT-8205-EntropyCalibration2", *lines]
    with pytest.raises(calib.CalibError, match="8-bit"):
        written(simple, "tensorrt", bits=4)


@pytest.mark.parametrize(
    ("version", "number"),
    [("8.6.1", 8601), ("8.6.1.post1", 8601), ("10.3", 100300), ("10.13.2.6", 101302), ("100300", 100300)],
)
def test_the_tensorrt_header_names_a_version(simple, written, version, number):
    header, *lines = written(simple, "tensorrt", tensorrt_version=version).splitlines()
    assert (header, lines) == (f"TRT-{number}-EntropyCalibration2", written(simple, "tensorrt").splitlines()[1:])


@pytest.mark.parametrize(("form", "version"), [("tensorrt", "latest"), ("tensorrt", "10.3\nx"), ("ort", "10.3")])
def test_a_wrong_tensorrt_version_is_refused(simple, written, form, version):
    with pytest.raises(calib.CalibError, match="a TensorRT version"):
        written(simple, form, tensorrt_version=version)


def test_missing_shards_are_named(example_model, example_data, written, cli, tmp_path):
    shards = [calib.record(example_model, example_data, limit=4, shard=(number, 2)) for number in range(2)]
    with pytest.warns(MissingShardsWarning, match="shard 1/2 of fashion-samples.npz is missing") as caught:
        written(shards[0], "ort")
    assert caught[0].filename == __file__
    shards[1].save(tmp_path / "1.h5")
    result = cli("export", "1.h5", "--to", "tensorrt", "--tensorrt-version", "10.0.1", "-o", "-")
    assert "warning: shard 0/2" in result.stderr and result.stdout.startswith("TRT-100001-")
    with warnings.catch_warnings(action="error"):
        written(calib.merge(shards), "ort")


def test_aimet(simple, written):
    old, usual, new = (json.loads(written(simple, "aimet", aimet_version=v)) for v in ("0.6.1", None, "2.0.0"))
    scale = 4 / 255
    assert [each["version"] for each in (old, usual, new)] == ["0.6.1", "1.0.0", "2.0.0"]
    ends = {"min": -64 * scale, "max": 191 * scale}
    assert old["activation_encodings"]["x"] == [
        {"bitwidth": 8, "dtype": "int", "is_symmetric": "False", "scale": scale, "offset": -64, **ends}
    ]
    kind = {"bw": 8, "dtype": "INT", "enc_type": "PER_TENSOR", "is_sym": False}
    assert usual["activation_encodings"][0] == {"name": "x", "scale": [scale], "offset": [-64], **kind}
    assert new["encodings"][0] == {"name": "x", "output_dtype": "uint8", "y_scale": scale, "y_zero_point": 64}


def test_a_weight_in_a_constant_node_goes_only_to_the_tools_that_need_it(record, written):
    model = cases.build("g (float[2] x) => (float[2] y) { w = Constant<value=float[2] {1, 2}>() y = Mul(x, w) }")
    stats = record(cases.Case(model, cases.feeds(cases.rand(2))))
    assert all('"w"' in written(stats, form) for form in ("ort", "quark"))
    assert '"w"' not in written(stats, "aimet")
    assert "w: " in written(stats, "tensorrt")


def test_quark(simple, written):
    ranges = {"x": [[-1], [3]], "t": [[-2], [6]], "y": [[-6], [2]]}
    assert json.loads(written(simple, "quark")) == {"tensors_range": ranges}


def test_one(simple, tmp_path):
    calib.export(simple, "one", tmp_path / "one.h5")
    with h5py.File(tmp_path / "one.h5") as file:
        assert list(file["value"]) == ["run_0", "run_1"]
        run = file["value/run_1/model_0/subg_0"]
        assert {name: run[name][:].tolist() for name in run} == {"input_0": [2, 3], "op_0": [4, 6], "op_1": [-6, -4]}
        assert run["op_0"].dtype == np.float32
        assert dict(file["name/model_0/subg_0"].attrs) == {"input_0": "x", "op_0": "t", "op_1": "y"}


def test_one_holds_no_fill(record, tmp_path):
    stats = record(cases.masked(-1e9))
    calib.export(stats, "one", tmp_path / "one.h5")
    assert calib.load(tmp_path / "one.h5")["t"].range() == pytest.approx(stats["t"].range())


def test_a_name_stays_text_in_a_spreadsheet(record, written):
    risky, plain = ["=1+1", "+a", "-a", "@a", "\tb", "007", "1e5", "TRUE"], ['a,"b"\nc', "/conv/层"]
    case, names = cases.doubler(cases.rand(1, 2)), ["x", *risky, *plain, "y"]
    del case.model.graph.node[:]
    case.model.graph.node.extend(onnx.helper.make_node("Neg", [a], [b]) for a, b in pairwise(names))
    stats = record(case)
    rows = list(csv.DictReader(written(stats, "csv").splitlines(keepends=True)))
    assert [row["name"] for row in rows] == ["x", *(f"'{name}" for name in risky), *plain, "y"]
    assert (float(rows[0]["low"]), float(rows[0]["high"])) == stats["x"].range()
    with pytest.raises(calib.CalibError, match="cannot hold the name"):
        written(stats, "tensorrt")


def numbers(content):
    if isinstance(content, dict | list):
        return [n for part in (content.values() if isinstance(content, dict) else content) for n in numbers(part)]
    return [content] if isinstance(content, float) else []


HARD = {
    **{name: cases.CASES[name] for name in ("infinity", "nan_first", "all_zero", "mask_minus_inf", "float16_wide")},
    "huge": lambda: cases.doubler([np.array([[-1e300, 1e300]])], dtype="double"),
    "tiny": lambda: cases.doubler([np.array([[0, 1e-44]], "f4")]),
}


@pytest.mark.parametrize("name", HARD)
@pytest.mark.parametrize("options", [{}, {"method": "mse"}, {"power_of_two": True}])
def test_no_export_holds_nan_inf_or_a_zero_scale(record, written, tmp_path, name, options):
    stats = record(HARD[name]())
    for form in ("ort", "quark", "aimet"):
        assert np.isfinite(np.float32(numbers(json.loads(written(stats, form, **options))))).all()
    scales = [each["scale"][0] for each in json.loads(written(stats, "aimet", **options))["activation_encodings"]]
    scales += [float(row["scale"]) for row in csv.DictReader(written(stats, "csv", **options).splitlines())]
    for line in written(stats, "tensorrt", **options).splitlines()[1:]:
        scales += struct.unpack(">f", bytes.fromhex(line[-8:]))
    assert len(scales) == 3 * len(stats)
    assert all(0 < np.float32(scale) < np.inf for scale in scales)
    calib.export(stats, "one", tmp_path / "one.h5")
    assert all(np.isfinite(tensor.per_sample).all() for tensor in calib.load(tmp_path / "one.h5"))


def test_tensors_without_values_are_named_and_left_out(record, written):
    case = cases.CASES["if_branches"]()
    case.samples = case.samples[:1]
    stats = record(case)
    with pytest.warns(UserWarning, match="no range for 'em', 'q'"):
        assert "em" not in json.loads(written(stats, "ort"))["data"]
    with warnings.catch_warnings(action="error"):
        given = json.loads(written(stats, "quark", overrides={"em": (-1, 1), "Abs": (0, 1)}))
    assert given["tensors_range"]["q"] == [[0], [1]]
    with pytest.warns(UserWarning, match="no range for 'x', 't', 'y'"):
        assert json.loads(written(record(cases.CASES["all_nan"]()), "ort"))["data"] == {}


def test_a_shared_name_gets_the_union(record, written):
    case = cases.CASES["local_function"]()
    [low], [high] = json.loads(written(record(case), "quark"))["tensors_range"]["inner"]
    assert (low, high) == pytest.approx((np.min(case.truth["inner"]), np.max(case.truth["inner"])))


def test_model_picks_one_of_a_pipeline(save, written):
    paths = [save(cases.doubler([]).model, "first.onnx"), save(cases.chain(2, (1, 2)), "second.onnx")]
    with calib.Recorder(paths) as recorder:
        recorder.session(0).run(None, {"x": np.ones((1, 2), "f4")})
        recorder.session(1).run(None, {"t0": np.ones((1, 2), "f4")})
    for options in ({"model": 1}, {"model": "second"}, {"for_model": paths[1]}):
        assert list(json.loads(written(recorder.stats, "ort", **options))["data"]) == ["t0", "t1", "t2"]
    assert len(written(recorder.stats, "csv").splitlines()) == 7
    for options in ({}, {"model": 2}):
        with pytest.raises(calib.CalibError, match=r"--model.*1 \(second.onnx\)"):
            written(recorder.stats, "ort", **options)


@pytest.mark.parametrize("form", FORMATS)
def test_an_input_is_never_overwritten(simple, tmp_path, form):
    simple.save(tmp_path / "stats.h5")
    for out, options in (("stats.h5", {}), ("model.onnx", {}), ("model.onnx", {"for_model": tmp_path / "model.onnx"})):
        before = (tmp_path / out).read_bytes()
        with pytest.raises(calib.CalibError, match="overwrite"):
            calib.export(tmp_path / "stats.h5", form, tmp_path / out, **options)
        assert (tmp_path / out).read_bytes() == before


def test_the_command(simple, tmp_path, cli):
    simple.save(tmp_path / "stats.h5")
    result = cli("export", "stats.h5", "--to", "quark", "-o", "q.json", "--method", "mean", "--override", "Neg=-1,1")
    assert result.stdout == "Exported 3 tensors to q.json\n"
    ranges = json.loads((tmp_path / "q.json").read_text())["tensors_range"]
    assert (ranges["x"], ranges["y"]) == ([[0.5], [1.5]], [[-1], [1]])
    assert "choose from ort" in cli("export", "stats.h5", "--to", "tflite", "-o", "t", status=1).stderr
    cli("export", "stats.h5", "--to", "ort", "-o", "t", "--override", "Neg", status=2)
    assert not (tmp_path / "t").exists()
