"""Execution providers, their options, and the share of processors."""

import os
import subprocess
import sys
from importlib import metadata
from importlib.util import find_spec

import numpy as np
import onnxruntime as ort
import pytest
from cases import W, build, feeds, rand

import calib
from calib.exec.run import parallelism, runtime
from calib.exec.run.whole import WholeModel

needs_qnn = pytest.mark.skipif(not find_spec("onnxruntime_qnn"), reason="needs the extra [qnn]")
MATMUL = "g (float[N,8] x) => (float[N,8] y) { y = MatMul(x, w) }"


def test_options_follow_the_name(save, monkeypatch):
    seen = []

    class Watched(ort.InferenceSession):
        def __init__(self, content, options, providers, **keywords):
            seen.append(providers)
            super().__init__(content, options, providers, **keywords)

    monkeypatch.setattr(ort, "InferenceSession", Watched)
    calib.record(save(build(MATMUL, w=W)), feeds(rand(1, 8)), providers=["cpu:id=1,shapes=a:1x3,b:2"])
    assert seen[-1] == [("CPUExecutionProvider", {"id": "1", "shapes": "a:1x3,b:2"})]
    with pytest.raises(calib.CalibError, match="NAME:KEY=VALUE"):
        calib.plan(save(build(MATMUL, w=W)), providers=["cpu:1"])


@pytest.mark.parametrize(
    ("installed", "cause"),
    [(["onnxruntime"], "needs onnxruntime-gpu"), (["onnxruntime", "onnxruntime-gpu"], "overwritten onnxruntime-gpu")],
)
def test_a_missing_cuda_names_its_cause_and_remedy(example_model, monkeypatch, installed, cause):
    monkeypatch.setattr(ort, "get_available_providers", lambda: ["CPUExecutionProvider"])
    monkeypatch.setattr(metadata, "packages_distributions", lambda: {"onnxruntime": installed})
    with pytest.raises(calib.CalibError, match=f"{cause}.*pip uninstall -y onnxruntime onnxruntime-gpu && pip install"):
        calib.plan(example_model, providers=["cuda"])


def assert_ran_in_float16(got, exact):
    """The NPU computes a float model in float16, which tells it from the CPU."""
    assert 1e-5 < np.abs(got - exact).max() < 2e-2


@needs_qnn
def test_qnn_runs_a_whole_model_at_each_shape(save):
    model = WholeModel(save(build(MATMUL, w=W)), runtime.configure("qnn", ()))
    for x in (rand(1, 8)[0], rand(3, 8)[0]):
        assert_ran_in_float16(model.run({"x": x})["y"], x @ W)


@needs_qnn
def test_qnn_records(save):
    x = rand(2, 8)[0]
    recorder = calib.Recorder(save(build(MATMUL, w=W)), providers=["qnn"])
    assert_ran_in_float16(recorder.session().run(None, {"x": x})[0], x @ W)


@needs_qnn
@pytest.mark.parametrize("nodes", ["y = Det(x)", "r = Relu(x) y = Det(r)"])
def test_what_qnn_refuses_runs_on_the_cpu_only_if_asked(save, nodes):
    path = save(build(f"g (float[2,2] x) => (float y) {{ {nodes} }}"))
    with pytest.raises(calib.CalibError, match="add --provider cpu"):
        WholeModel(path, runtime.configure("qnn", ()))
    mixed = WholeModel(path, runtime.configure(["qnn", "cpu"], ()))
    assert mixed.run({"x": 2 * np.eye(2, dtype="f")})["y"] == pytest.approx(4, rel=1e-3)


def test_a_session_is_used_through_its_public_methods(save, monkeypatch):
    real = ort.InferenceSession

    class PublicOnly:
        def __init__(self, *arguments, **keywords):
            session = real(*arguments, **keywords)
            vars(self).update({name: getattr(session, name) for name in dir(session) if not name.startswith("_")})

    monkeypatch.setattr(ort, "InferenceSession", PublicOnly)
    assert calib.record(save(build(MATMUL, w=W)), feeds(rand(1, 8))).samples == 4


def test_the_library_turns_off_telemetry():
    environment = {name: value for name, value in os.environ.items() if name != "ORT_DISABLE_TELEMETRY"}
    code = "import calib, os, sys; print(os.environ['ORT_DISABLE_TELEMETRY'], 'onnxruntime' in sys.modules)"
    assert subprocess.check_output([sys.executable, "-c", code], env=environment, text=True) == "1 False\n"


V1 = {"cpu,cpuacct/cpu.cfs_quota_us": "250000", "cpu,cpuacct/cpu.cfs_period_us": "100000"}


@pytest.mark.parametrize(
    ("own", "files", "expected"),
    [
        ("0::/", {"cpu.max": "max 100000"}, 64),
        ("0::/", {"cpu.max": "150000 100000"}, 2),
        ("0::/pod/app", {"pod/app/cpu.max": "400000 100000"}, 4),
        ("0::/pod/app", {"pod/app/cpu.max": "max 100000", "pod/cpu.max": "500000 100000"}, 5),
        ("0::/pod/app", {"other/cpu.max": "100000 100000"}, 64),
        ("5:memory:/x\n4:cpu,cpuacct:/docker/abc", V1, 3),
        ("4:cpu,cpuacct:/", V1 | {"cpu,cpuacct/cpu.cfs_quota_us": "-1"}, 64),
        ("1:cpu:/job", {"cpu/job/cpu.cfs_quota_us": "50000", "cpu/job/cpu.cfs_period_us": "100000"}, 1),
    ],
)
def test_cpu_quotas(tmp_path, monkeypatch, own, files, expected):
    for name, text in {**files, "own": own}.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(f"{text}\n")
    monkeypatch.setattr(parallelism, "CGROUP_ROOT", tmp_path)
    monkeypatch.setattr(parallelism, "OWN_CGROUPS", tmp_path / "own")
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: range(64), raising=False)
    assert parallelism.cpus() == expected
