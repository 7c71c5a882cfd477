"""Have AIMET, Quark and ModelOpt each quantize a model from our export, and check that they used its ranges.

    .venv/bin/python tests/consumers/check.py [aimet] [quark] [modelopt]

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


TRIALS = {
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


def check(tool, model, data):
    """Whether every trial of a tool passed."""
    import calib

    python, folder, passed = environment(tool), BUILD / "runs" / tool, True
    folder.mkdir(parents=True, exist_ok=True)
    stats = calib.record(model, data, limit=32)
    for call, form, options in TRIALS[tool]:
        export, out, log = folder / "ranges.json", folder / "quantized.onnx", folder / "log.txt"
        calib.export(stats, form, export, **METHOD, **options)
        out.unlink(missing_ok=True)
        # ModelOpt writes over the model that it is given.
        copy = shutil.copy(model, folder / "model.onnx")
        with log.open("w") as stream:
            command = [python, __file__, "--call", call.__name__, copy, export, out]
            path = {"PATH": f"{python.parent}{os.pathsep}{os.environ['PATH']}"}
            ended = subprocess.run(command, cwd=folder, env=os.environ | path, stdout=stream, stderr=stream)
        if ended.returncode:
            print(f"{call.__name__} {options}: FAILED", *log.read_text().splitlines()[-10:], sep="\n")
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


def output_change(model, quantized, data):
    """The relative error of the first output, on the first rows of an .npz."""
    import onnxruntime

    onnxruntime.set_default_logger_severity(3)
    with np.load(data) as file:
        arrays = {name: file[name][:8] for name in file}
    feeds = [{name: array[row : row + 1] for name, array in arrays.items()} for row in range(8)]
    sessions = (onnxruntime.InferenceSession(path) for path in (model, quantized))
    wanted, found = (np.array([session.run(None, feed)[0] for feed in feeds]) for session in sessions)
    return np.linalg.norm(found - wanted) / np.linalg.norm(wanted)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("tools", nargs="*", metavar="TOOL", help=f"any of {', '.join(TRIALS)}; by default all")
    parser.add_argument("--call", nargs=4, help=argparse.SUPPRESS)
    given = parser.parse_args()
    if given.call:
        globals()[given.call[0]](*given.call[1:])
    else:
        failed = [tool for tool in given.tools or TRIALS if not check(tool, MODEL, DATA)]
        sys.exit(f"failed: {', '.join(failed)}" if failed else 0)
