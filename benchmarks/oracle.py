"""Check a recording of each benchmark model against NumPy, and its export against ONNX Runtime's own calibration.

The exit status is 1 if anything differs.
"""

import argparse
import logging
import math
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import naive
import numpy as np
import onnx
import zoo
from contenders import Reader
from numpy.typing import ArrayLike, NDArray
from onnxruntime.quantization import quantize_static

import calib

ROUNDING = 1e-4
"""Of a tensor's largest magnitude. Fused operators round differently, and the difference grows through the layers."""
QUANTILE_ERROR = 0.01
QUANTILES = (0.0001, 0.01, 0.25, 0.5, 0.75, 0.99, 0.9999)
MASK_FILL = 1e30
"""Magnitudes beyond this are left out of a tensor's largest, or a masked tensor would pass with any other values."""
SHOWN = 10


def differences(what: str, found: Any, expected: ArrayLike, absolute: float, relative: float) -> Iterator[str]:
    """Describe the first element that is out of tolerance, if any. None counts as NaN."""
    found, expected = np.asarray(found, np.float64), np.asarray(expected, np.float64)
    if found.shape != expected.shape:
        yield f"{what} has shape {found.shape}, not {expected.shape}"
    elif (wrong := ~np.isclose(found, expected, relative, absolute, equal_nan=True)).any():
        index = np.argwhere(wrong)[0].tolist()
        yield f"{what}{index or ''} is {found[wrong][0]:.9g}, not {expected[wrong][0]:.9g}"


def check_quantiles(tensor: calib.TensorStats, ordered: NDArray[Any], slack: float) -> Iterator[str]:
    """Compare with NumPy's linear quantile.

    That is a weighted sum of two neighbours. Where their signs differ they cancel, so the error is taken relative to
    the same sum of their magnitudes.
    """
    for q in QUANTILES:
        rank = q * (len(ordered) - 1)
        neighbours = ordered[[math.floor(rank), math.ceil(rank)]].astype(np.float64)
        expected, magnitude = np.array([neighbours, np.abs(neighbours)]) @ [1 - rank % 1, rank % 1]
        yield from differences(f"quantile({q})", tensor.quantile(q), expected, slack + QUANTILE_ERROR * magnitude, 0)


def check_tensor(tensor: calib.TensorStats, values: naive.Values, axis: int | None, full: bool) -> Iterator[str]:
    """Compare one tensor's statistics with its values. Only a `full` recording has quantiles and channels."""
    flat = np.concatenate([value.reshape(-1) for value in values])
    finite = flat[np.isfinite(flat)]
    magnitudes = np.abs(finite)
    slack = ROUNDING * float(magnitudes.max(initial=0, where=magnitudes < MASK_FILL))

    counts = [finite.size, np.isnan(flat).sum(), np.isinf(flat).sum()]
    yield from differences("(finite, NaN, Inf)", [tensor.count, tensor.nan_count, tensor.inf_count], counts, 0, 0)
    yield from differences("(min, max)", [tensor.min, tensor.max], naive.extremes(flat), slack, 1e-6)
    yield from differences("per_sample", tensor.per_sample, [naive.extremes(value) for value in values], slack, 1e-6)
    if not full:
        return
    if finite.size:
        yield from check_quantiles(tensor, np.sort(finite), slack)
    rank = values[0].ndim
    if axis is not None and (tensor.channel_axis is None or (tensor.channel_axis - axis) % rank):
        yield f"channel_axis is {tensor.channel_axis}, not {axis}"
    elif tensor.channel_axis is not None:
        channels = np.array([naive.extremes(value, tensor.channel_axis) for value in values])
        yield from differences("channel_min", tensor.channel_min, np.fmin.reduce(channels[..., 0]), slack, 1e-6)
        yield from differences("channel_max", tensor.channel_max, np.fmax.reduce(channels[..., 1]), slack, 1e-6)
        rows = [np.moveaxis(value, tensor.channel_axis, 0).reshape(len(channels[0]), -1) for value in values]
        columns = np.ma.masked_invalid(np.concatenate(rows, axis=1).astype(np.float64))
        yield from differences("channel_count", tensor.channel_count, columns.count(axis=1), 0, 0)
        yield from differences("channel_mean", tensor.channel_mean, columns.mean(axis=1).filled(np.nan), slack, 1e-6)
        yield from differences("channel_std", tensor.channel_std, columns.std(axis=1).filled(np.nan), slack, 1e-6)


def check_recording(stats: calib.Stats, truth: dict[str, naive.Values], axes: dict[str, int]) -> Iterator[str]:
    """Compare every tensor, and name those that only one side has."""
    yield from (f"{tensor.name}: is no float tensor of the model" for tensor in stats if tensor.name not in truth)
    for name, values in truth.items():
        if name not in stats:
            yield f"{name}: is missing"
            continue
        for problem in check_tensor(stats[name], values, axes.get(name), full=not stats.dump.minmax_only):
            yield f"{name}: {problem}"


def check_model(name: str, samples: int) -> bool:
    """Record a model both ways, since each has its own plan, and report on each."""
    path, feeds = zoo.model(name), zoo.samples(name, samples)
    truth, axes = naive.float_tensors(path, feeds), naive.channel_axes(path)
    passed = True
    for title, minmax_only in ((name, False), (f"{name} --minmax-only", True)):
        problems = check_recording(calib.record(path, feeds, minmax_only=minmax_only), truth, axes)
        passed &= report(title, f"{len(truth)} tensors", list(problems))
    return passed


def quantization_parameters(model: Path, out: Path, **source: Any) -> dict[str, NDArray[Any]]:
    """Every scale and zero point that `quantize_static` writes, by name."""
    quantize_static(model, out, **source)
    return {
        initializer.name: onnx.numpy_helper.to_array(initializer)
        for initializer in onnx.load(out).graph.initializer
        if initializer.name.endswith(("_scale", "_zero_point"))
    }


def check_export(name: str, samples: int) -> bool:
    """Quantize from our export with no data at all, then from the data, and report whether the scales agree."""
    path, feeds = zoo.model(name), zoo.samples(name, samples)
    with tempfile.TemporaryDirectory() as folder:
        cache, out = Path(folder, "ranges.json"), Path(folder, "int8.onnx")
        calib.export(calib.record(path, feeds), "ort", cache)
        ours = quantization_parameters(path, out, calibration_data_reader=None, calibration_cache_path=cache)
        theirs = quantization_parameters(path, out, calibration_data_reader=Reader(feeds))
    problems = [f"{key} is in only one of the two models" for key in sorted(ours.keys() ^ theirs.keys())]
    for key in sorted(ours.keys() & theirs.keys()):
        # Rounding can move a zero point that falls midway between two integers.
        tolerance = (0, ROUNDING) if key.endswith("_scale") else (1, 0)
        problems += differences(key, ours[key], theirs[key], *tolerance)
    return report(f"{name} through quantize_static", f"{len(theirs)} scales and zero points", problems)


def report(title: str, checked: str, problems: list[str]) -> bool:
    """Print one check's outcome, and tell whether it passed."""
    print(f"{title}: {checked}, {len(problems) or 'no'} mismatches", *problems[:SHOWN], sep="\n  ", flush=True)
    return not problems


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--models", nargs="+", choices=zoo.MODELS, default=zoo.STANDARD)
    parser.add_argument("--samples", type=int, default=3, help="every tensor of every sample is held in memory")
    options = parser.parse_args()
    if options.samples < 1:
        parser.error("--samples must be at least 1")

    logging.disable(logging.WARNING)  # quantize_static advises pre-processing on every call.
    passed = [check_model(name, options.samples) for name in options.models]
    if "resnet50" in options.models:
        passed.append(check_export("resnet50", options.samples))
    raise SystemExit(0 if all(passed) else 1)


if __name__ == "__main__":
    main()
