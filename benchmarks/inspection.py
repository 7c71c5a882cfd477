"""Time looking at large dumps: `calib.load`, `calib show`, `calib --help` and the report.

Run it in the project's own environment, with Chromium installed: .venv/bin/python benchmarks/inspection.py
"""

import os
import shutil
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path

os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")

import numpy as np
import onnx
from playwright.sync_api import sync_playwright

import calib

WIDTH = 64
SIZES = [(5_000, 128, 32), (500, 20_000, 1)]
"""Tensors, samples, and the rows of a sample."""
COMMAND = Path(sys.executable).with_name("calib")


def record(folder: Path, tensors: int, samples: int, rows: int) -> Path:
    """Dump a stack of residual blocks, with names as long as an exported transformer's."""
    rng = np.random.default_rng(0)
    nodes, last = [], "x"
    for block in range(tensors // 4):
        a, b, c, d = (
            f"/encoder/layer.{block}/attention/output/{op}_output_0" for op in ("MatMul", "Tanh", "Add", "Norm")
        )
        steps = [
            ("MatMul", [last, "w"], a),
            ("Tanh", [a], b),
            ("Add", [b, last], c),
            ("LayerNormalization", [c, "g"], d),
        ]
        nodes += [onnx.helper.make_node(operator, inputs, [output]) for operator, inputs, output in steps]
        last = d
    weights = {"w": rng.normal(size=(WIDTH, WIDTH)) / 8, "g": np.ones(WIDTH)}
    initializers = [onnx.numpy_helper.from_array(value.astype(np.float32), name) for name, value in weights.items()]
    x, y = (onnx.helper.make_tensor_value_info(name, onnx.TensorProto.FLOAT, [rows, WIDTH]) for name in ("x", last))
    graph = onnx.helper.make_graph(nodes, "stack", [x], [y], initializers)
    model = onnx.helper.make_model(graph, ir_version=9, opset_imports=[onnx.helper.make_opsetid("", 17)])
    onnx.save(model, folder / "stack.onnx")
    dump = folder / f"{tensors}.h5"
    data = ({"x": rng.standard_normal((rows, WIDTH), np.float32)} for _ in range(samples))
    calib.record(folder / "stack.onnx", data, out=dump)
    return dump


def seconds(action: Callable[[], object], repeats: int = 5) -> float:
    """The median wall-clock time."""
    times = []
    for _ in range(repeats):
        start = time.perf_counter()
        action()
        times.append(time.perf_counter() - start)
    return float(np.median(times))


def command(*arguments: str | Path) -> None:
    subprocess.run([COMMAND, *arguments], check=True, stdout=subprocess.DEVNULL)


def usable(report: Path) -> float:
    """Seconds to open the page, search it, click a row and paint that tensor's plots."""
    with sync_playwright() as playwright:
        page = playwright.chromium.launch(executable_path=shutil.which("chromium")).new_page()

        def use() -> None:
            page.goto(report.as_uri())
            page.fill("#search", "layer.99/")
            page.click("#tensors tbody tr")
            page.evaluate("new Promise(requestAnimationFrame)")

        return seconds(use, 3)


def measure(dump: Path) -> dict[str, str]:
    report = dump.with_suffix(".html")
    return {
        "`calib.load`": f"{seconds(lambda: calib.load(dump)):.3f} s",
        "`calib show`": f"{seconds(lambda: command('show', dump)):.2f} s",
        "`calib --help`": f"{seconds(lambda: command('--help')):.2f} s",
        "`calib report`": f"{seconds(lambda: command('report', dump, '-o', report), 1):.1f} s",
        "Report's size": f"{report.stat().st_size / 1e6:.1f} MB",
        "Open, search and click": f"{usable(report):.2f} s",
    }


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        results = [measure(record(Path(scratch), *size)) for size in SIZES]
    print("| |", " | ".join(f"{tensors:,} tensors, {samples:,} samples" for tensors, samples, _ in SIZES), "|")
    print("|---" * (len(SIZES) + 1) + "|")
    for figure in results[0]:
        print(f"| {figure} |", " | ".join(result[figure] for result in results), "|")
