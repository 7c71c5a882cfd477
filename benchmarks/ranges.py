"""Check range methods and matching on real models. The exit status is 1 if a check fails."""

import argparse
import sys
import tempfile
import time
from pathlib import Path

sys.path.append(str(Path(__file__).resolve().parent.parent / "tests"))

import brute_force
import numpy as np
import onnx
import zoo
from onnx import numpy_helper
from onnxruntime.quantization import quant_pre_process, quantize_static

import calib
from calib.core.ranges import METHODS

TENSORS = 40
"""Of each model, evenly spaced, whose raw values are kept."""
MANY = 100_000
"""The true error of fewer values is ragged: some scale always happens to suit them, which no histogram can know."""


def speed(folder: Path) -> bool:
    """Each method over all of MiniLM's tensors, from a dump that was just loaded."""
    calib.record(zoo.model("minilm"), zoo.sample_file("minilm"), out=folder / "minilm.h5")
    slowest = 0.0
    for method in METHODS:
        stats = calib.load(folder / "minilm.h5")
        wall, cpu = time.perf_counter(), time.process_time()
        stats.ranges(method)
        wall, cpu = time.perf_counter() - wall, time.process_time() - cpu
        slowest = max(slowest, wall)
        print(f"{method}: {len(stats)} tensors in {wall:.3f} s ({cpu:.3f} s of CPU)")
    return slowest < 0.5


def accuracy(folder: Path) -> bool:
    """Percentiles and the mse range against the raw values."""
    passed = True
    for name, count in (("resnet50", 4), ("minilm", 8), ("det", 1), ("cls", 64)):
        feeds = zoo.samples(name, count)
        first = calib.record(zoo.model(name), feeds[:1], minmax_only=True)
        varied = [t.name for t in first if t.operator and not t.info.constant and t.min != t.max and t.min > -1e4]
        keep = brute_force.Keep({varied[at] for at in np.linspace(0, len(varied) - 1, TENSORS, dtype=int)})
        stats = calib.record(zoo.model(name), feeds, hooks=[keep])
        off, excess = [], {True: [0.0], False: [0.0]}
        for tensor in keep.names:
            values = keep.values(tensor)
            for share in (99, 99.9, 99.99):
                wanted = np.percentile(values, [100 - share, share])
                found = stats[tensor].range("percentile", percentile=share)
                off += [abs(a - b) / abs(b) for a, b in zip(found, wanted, strict=True) if a != b]
            ours, best = brute_force.error(values, *stats[tensor].range("mse")), brute_force.least_error(values)
            excess[len(values) >= MANY].append(ours / best - 1 if ours else 0.0)
        many, few = excess[True], excess[False]
        print(
            f"{name}: percentiles off by at most {max(off):.2%}; mse above the best by at most {max(many):.2%} on "
            f"{len(many) - 1} tensors of {MANY:,} values or more, and {max(few):.2%} on {len(few) - 1} of fewer"
        )
        passed &= max(off) < 0.01 and max(many) < 0.02
    return passed


def optimized(folder: Path) -> bool:
    """A dump of PP-OCR det against that model after `quant_pre_process`, and with one number of a weight changed."""
    model, prepared, changed = zoo.model("det"), folder / "prepared.onnx", folder / "changed.onnx"
    stats = calib.record(model, zoo.samples("det", 2))
    quant_pre_process(model, prepared, skip_symbolic_shape=True)
    exported = calib.export(stats, "ort", folder / "ranges.json", for_model=prepared)
    quantize_static(prepared, folder / "int8.onnx", None, calibration_cache_path=folder / "ranges.json")
    print(f"after quant_pre_process: {len(exported.written)} tensors served, {len(exported.unmatched)} unmatched")
    passed, rng = not exported.unmatched, np.random.default_rng(0)
    for label, source in (("as recorded", model), ("after quant_pre_process", prepared)):
        for step in (1.0, 0.1, 0.01):
            refused, trials = 0, 10
            for _ in range(trials):
                proto = onnx.load(source)
                held = {node.output[0]: node.attribute[0].t for node in proto.graph.node if node.op_type == "Constant"}
                held |= {weight.name: weight for weight in proto.graph.initializer}
                weight = held[rng.choice([node.input[1] for node in proto.graph.node if node.op_type == "Conv"])]
                values = numpy_helper.to_array(weight).copy()
                values.flat[rng.integers(values.size)] += step
                weight.CopyFrom(numpy_helper.from_array(values, weight.name))
                onnx.save(proto, changed)
                try:
                    calib.export(stats, "ort", folder / "ranges.json", for_model=changed)
                except calib.CalibError:
                    refused += 1
            print(f"{label}, one number moved by {step}: refused {refused} times of {trials}")
            passed &= refused == trials
    return passed


CHECKS = {check.__name__: check for check in (speed, accuracy, optimized)}

if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("checks", nargs="*", metavar="CHECK", help=f"any of {', '.join(CHECKS)}; by default all")
    failed = []
    for chosen in parser.parse_args().checks or CHECKS:
        with tempfile.TemporaryDirectory() as scratch:
            failed += [] if CHECKS[chosen](Path(scratch)) else [chosen]
    sys.exit(f"failed: {', '.join(failed)}" if failed else 0)
