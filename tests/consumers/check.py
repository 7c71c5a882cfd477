"""Have AIMET, Quark and ModelOpt each quantize a model from our export, and check that they used its ranges.
Have AIMET load an NPU's whole plan, and Rockchip's toolkit simulate `--target npu`, and check their accuracy.

    .venv/bin/python tests/consumers/check.py [aimet] [quark] [modelopt] [rknn] [--zoo MODEL]

Each tool gets an environment of its own under build/consumers, since their requirements conflict. This file runs
again in there to call the tool, so it imports calib and the tools late.
"""

import argparse
import json
import os
import shutil
import subprocess
import sys
import venv
from pathlib import Path

os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")

import numpy as np
import onnx

HERE = Path(__file__).resolve().parent
PROJECT = HERE.parent.parent
BUILD = PROJECT / "build" / "consumers"
MODEL, DATA = PROJECT / "models" / "fashion.onnx", PROJECT / "models" / "fashion-samples.npz"
METHOD = {"method": "percentile", "percentile": 99.9}
"""Unlike any tool's default, so that a tool that calibrated for itself would fail the check."""


def aimet(model, export, out):
    import aimet_onnx

    onnx.save(aimet_onnx.encodings_to_onnx_qdq(onnx.load(model), export), out)


def aimet_sim(model, export, out):
    from aimet_onnx.quantsim import QuantizationSimModel, load_encodings_to_sim

    sim = QuantizationSimModel(onnx.load(model))
    encodings = json.loads(Path(export).read_text())
    # A simulation fuses some operations, and refuses the names that it has lost.
    encodings["activation_encodings"] = [
        each for each in encodings["activation_encodings"] if each["name"] in sim.qc_quantize_op_dict
    ]
    load_encodings_to_sim(sim, encodings, strict=False, allow_overwrite=False, disable_missing_quantizers=False)
    onnx.save(sim.to_onnx_qdq(), out)


def quark(model, export, out):
    from quark.onnx import Int8Spec, ModelQuantizer, QConfig, QLayerConfig, UInt8Spec

    layers = QLayerConfig(activation=UInt8Spec(), weight=Int8Spec())
    untouched = {"SkipPreprocess": True, "UseRandomData": True}
    ModelQuantizer(QConfig(layers, extra_options={"SaveAndRestore": export, **untouched})).quantize_model(model, out)


def modelopt(model, export, out):
    from modelopt.onnx.quantization import quantize

    quantize(
        model, calibration_cache_path=export, calibration_eps=["cpu"], high_precision_dtype="fp32", output_path=out
    )


def aimet_plan(model, data, out):
    import aimet_onnx
    import onnxruntime

    quantized = aimet_onnx.encodings_to_onnx_qdq(onnx.load(model), str(Path(model).with_suffix(".encodings")))
    session = onnxruntime.InferenceSession(quantized.SerializeToString())
    np.save(out, [session.run(None, feed)[0] for feed in first_rows(data)])


def aimet_plan_sim(model, data, out):
    from aimet_onnx.quantsim import QuantizationSimModel, load_encodings_to_sim

    sim = QuantizationSimModel(onnx.load(model))
    load_encodings_to_sim(sim, str(Path(model).with_suffix(".encodings")), strict=False, allow_overwrite=False)
    np.save(out, [sim.session.run(None, feed)[0] for feed in first_rows(data)])


def rknn(model, data, out):
    from rknn.api import RKNN

    toolkit = RKNN()
    toolkit.config(target_platform="rk3588")
    # The model brings its own scales, so the toolkit needs no data.
    assert toolkit.load_onnx(model) == toolkit.build(do_quantization=False) == toolkit.init_runtime() == 0
    np.save(out, [toolkit.inference(list(feed.values()), data_format="nchw")[0] for feed in first_rows(data)])


NPU_TRIALS = {
    "aimet": [
        *((aimet_plan, {"target": "qnn", "aimet_version": version}) for version in ("0.6.1", "1.0.0", "2.0.0")),
        (aimet_plan_sim, {"target": "qnn"}),
    ],
    "rknn": [(rknn, {"target": "npu"}), (rknn, {"target": "npu", "per_tensor": True})],
}
WITHOUT_REQUIREMENTS = {"rknn": "rknn-toolkit2==2.5.*"}
TRIALS = {
    "rknn": [],
    "aimet": [
        *((aimet, "aimet", {"aimet_version": version}) for version in ("0.6.1", "1.0.0", "2.0.0")),
        (aimet, "aimet", {"symmetric": True}),
        (aimet_sim, "aimet", {}),
    ],
    "quark": [(quark, "quark", {})],
    "modelopt": [(modelopt, "tensorrt", {"symmetric": True})],
}


def environment(tool):
    """The Python of a tool's environment, which is built or brought up to date if need be."""
    folder, requirements = BUILD / tool, HERE / f"{tool}.txt"
    python, installed = folder / "bin" / "python", folder / "installed.txt"
    if not installed.exists() or installed.read_text() != requirements.read_text():
        print(f"installing {tool} into {folder}", flush=True)
        venv.create(folder, symlinks=True, with_pip=True)
        subprocess.run([python, "-m", "pip", "install", "--quiet", "--requirement", requirements], check=True)
        if tool in WITHOUT_REQUIREMENTS:
            subprocess.run([python, "-m", "pip", "install", "-q", "--no-deps", WITHOUT_REQUIREMENTS[tool]], check=True)
        shutil.copy(requirements, installed)
    return python


def scales(path):
    """The scale of each quantized activation, by the name of the tensor before the quantizer and of that after it."""
    graph = onnx.load(path).graph
    held = {weight.name: onnx.numpy_helper.to_array(weight) for weight in graph.initializer}
    restored = {node.input[0]: node.output[0] for node in graph.node if node.op_type == "DequantizeLinear"}
    fixed = set(held)
    for node in graph.node:
        fixed.update(node.output if fixed.issuperset(node.input) else ())
    quantizers = [node for node in graph.node if node.op_type == "QuantizeLinear" and node.input[0] not in fixed]
    return [((node.input[0], restored.get(node.output[0])), held[node.input[1]]) for node in quantizers]


def called(python, call, *files):
    """Call one of this file's functions in a tool's environment, and say whether it ended well."""
    folder, path = files[0].parent, {"PATH": f"{python.parent}{os.pathsep}{os.environ['PATH']}"}
    with (folder / "log.txt").open("w") as stream:
        command = [python, Path(__file__).resolve(), "--call", call.__name__, *files]
        ended = subprocess.run(command, cwd=folder, env=os.environ | path, stdout=stream, stderr=stream)
    if ended.returncode:
        print(f"{call.__name__}: FAILED", *(folder / "log.txt").read_text().splitlines()[-10:], sep="\n")
    return not ended.returncode


def check_npu(tool, model, data):
    """Whether a tool's outputs are within 6 dB of those that ONNX Runtime gets from calib's own file."""
    import calib

    python, folder, passed = environment(tool), BUILD / "runs" / tool, True
    folder.mkdir(parents=True, exist_ok=True)
    stats, wanted = calib.record(model, data, limit=32), first_outputs(model, data)
    ours, plan, out = folder / "npu.onnx", folder / "plan.onnx", folder / "outputs.npy"
    for call, options in NPU_TRIALS[tool]:
        calib.quantize(model, stats, ours, save_plan=plan, **options)
        if not called(python, call, ours if call is rknn else plan, data, out):
            passed = False
            continue
        own, theirs = (
            10 * np.log10(wanted.var() / np.square(found - wanted).mean())
            for found in (first_outputs(ours, data), np.load(out))
        )
        # A tool that rounded nothing would be far above.
        good = own - 6 < theirs < own + 6
        verdict = "passed" if good else "FAILED"
        print(f"{call.__name__} {options} on {model.name}: {verdict}; {theirs:.1f} dB, for our {own:.1f}", flush=True)
        passed &= good
    return passed


def check(tool, model, data):
    """Whether every trial of a tool passed."""
    import calib

    python, folder, passed = environment(tool), BUILD / "runs" / tool, True
    folder.mkdir(parents=True, exist_ok=True)
    stats = calib.record(model, data, limit=32)
    for call, form, options in TRIALS[tool]:
        export, out = folder / "ranges.json", folder / "quantized.onnx"
        calib.export(stats, form, export, **METHOD, **options)
        out.unlink(missing_ok=True)
        # ModelOpt writes over the model that it is given.
        copy = shutil.copy(model, folder / "model.onnx")
        if not called(python, call, Path(copy), export, out):
            passed = False
            continue
        symmetric = options.get("symmetric", False)
        wanted = {
            name: (max(high, 0) - min(low, 0)) / (254 if symmetric else 255)
            for name, (low, high) in stats.ranges(**METHOD, symmetric=symmetric).items()
        }
        # A tool may give a tensor its neighbour's scale, as around a Relu or a Reshape, but must make up none.
        found = scales(out)
        own = sum(any(np.allclose(scale, wanted.get(name, 0), 1e-5, 0) for name in names) for names, scale in found)
        ours = sum(np.isclose(scale.max(), list(wanted.values()), 1e-5, 0).any() for _, scale in found)
        change = output_change(model, out, data)
        good = 0 < len(found) == ours and own > len(found) / 2 and change < 0.2
        print(
            f"{call.__name__} {options}: {'passed' if good else 'FAILED'}; of {len(found)} scales {ours} are ours and "
            f"{own} their own tensor's; the output moves by {change:.1%}",
            flush=True,
        )
        passed &= good
    return passed


def first_rows(data):
    """A feed for each of the first rows of an .npz."""
    with np.load(data) as file:
        arrays = {name: file[name][:8] for name in file}
    return [{name: array[row : row + 1] for name, array in arrays.items()} for row in range(8)]


def first_outputs(model, data):
    """A model's first output on those rows."""
    import onnxruntime

    onnxruntime.set_default_logger_severity(3)
    session = onnxruntime.InferenceSession(model)
    return np.array([session.run(None, feed)[0] for feed in first_rows(data)])


def output_change(model, quantized, data):
    """The relative error of that output."""
    wanted, found = first_outputs(model, data), first_outputs(quantized, data)
    return np.linalg.norm(found - wanted) / np.linalg.norm(wanted)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("tools", nargs="*", metavar="TOOL", help=f"any of {', '.join(TRIALS)}; by default all")
    parser.add_argument("--zoo", default="resnet18", help="a benchmark model that the NPU trials use too, if cached")
    parser.add_argument("--call", nargs=4, help=argparse.SUPPRESS)
    given = parser.parse_args()
    if given.call:
        globals()[given.call[0]](*given.call[1:])
    else:
        tools, real = given.tools or TRIALS, PROJECT / "benchmarks" / ".cache" / f"{given.zoo}.onnx"
        pairs = [(MODEL, DATA), (real, real.with_suffix(".npz"))]
        if not all(path.exists() for path in pairs[1]):
            print(f"{given.zoo} is left out. To fetch it: benchmarks/run zoo --models {given.zoo} --data FOLDER")
            del pairs[1]
        failed = [tool for tool in tools if not check(tool, MODEL, DATA)]
        failed += [tool for tool in tools for pair in pairs if tool in NPU_TRIALS and not check_npu(tool, *pair)]
        sys.exit(f"failed: {', '.join(failed)}" if failed else 0)
