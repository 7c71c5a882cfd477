"""Score a quantized benchmark model against its float original, with NumPy and ONNX Runtime alone."""

from collections import defaultdict
from functools import lru_cache
from pathlib import Path
from typing import Any

import numpy as np
import onnx
import onnxruntime
import zoo
from corpus import Pool
from numpy.typing import NDArray

CACHE = zoo.CACHE / "accuracy"
SAMPLES = 32
"""In each calibration subset, and in the evaluation set."""
WEIGHTED = ("Conv", "ConvTranspose", "MatMul", "Gemm")


def feeds(name: str, pool: Pool, subset: int = 0) -> list[zoo.Feed]:
    """One subset of a pool's samples."""
    path = CACHE / f"{name}-{pool}-{subset}.npz"
    if not path.exists():
        CACHE.mkdir(parents=True, exist_ok=True)
        drawn = zoo.samples(name, SAMPLES, pool, subset)
        np.savez(path, **{key: np.concatenate([feed[key] for feed in drawn]) for key in drawn[0]})
    arrays = dict(np.load(path))
    return [{key: array[row : row + 1] for key, array in arrays.items()} for row in range(SAMPLES)]


def session(model: Path, threads: int = 1) -> onnxruntime.InferenceSession:
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads, options.log_severity_level = threads, 3
    options.add_session_config_entry("session.force_spinning_stop", "1")
    return onnxruntime.InferenceSession(model, options, providers=["CPUExecutionProvider"])


def score(name: str, model: Path) -> dict[str, float]:
    """Centred SQNR in dB, the task's own figure, and the share of weights that is really quantized."""
    running = session(model)
    signal = noise = 0.0
    tasks = []
    for feed, reference in zip(feeds(name, "evaluation"), _references(name), strict=True):
        actual = _output(name, running, feed)
        signal += _centred_energy(reference)
        noise += _centred_energy(actual - reference)
        tasks.append(_task(name, feed, reference, actual))
    return {"sqnr": float(10 * np.log10(signal / noise)), "task": _average(name, tasks), "coverage": coverage(model)}


def float_task(name: str) -> float:
    """The task's figure for the float model itself."""
    pairs = zip(feeds(name, "evaluation"), _references(name), strict=True)
    return _average(name, [_task(name, feed, reference, reference) for feed, reference in pairs])


def task_title(name: str) -> str:
    return {"distilgpt2": "perplexity", "minilm": "cosine", "det": "text-pixel IoU"}.get(name, "top-1 agreement")


def coverage(model: Path) -> float:
    """The share of the weighted layers' weights, by size, that is stored in 8 bits and meets an 8-bit input."""
    graph = onnx.load(model).graph
    stored = {tensor.name: tensor for tensor in graph.initializer}
    stored |= {node.output[0]: node.attribute[0].t for node in graph.node if node.op_type == "Constant"}
    producers = {output: node for node in graph.node for output in node.output}
    eight_bits = (onnx.TensorProto.INT8, onnx.TensorProto.UINT8)
    sizes: dict[bool, int] = defaultdict(int)
    for node in graph.node:
        if node.op_type not in WEIGHTED:
            continue
        weight, source = node.input[1], producers.get(node.input[0])
        while weight not in stored and weight in producers:
            if producers[weight].op_type not in ("DequantizeLinear", "QuantizeLinear", "Transpose", "Identity"):
                break
            weight = producers[weight].input[0]
        if weight in stored:
            met = source and source.op_type == "DequantizeLinear" and stored[source.input[2]].data_type in eight_bits
            sizes[bool(met) and stored[weight].data_type in eight_bits] += int(np.prod(stored[weight].dims))
    return sizes[True] / sum(sizes.values())


@lru_cache(1)
def _references(name: str) -> NDArray[np.float32]:
    path = CACHE / f"{name}-float.npy"
    if not path.exists():
        running = session(zoo.model(name))
        np.save(path, [_output(name, running, feed) for feed in feeds(name, "evaluation")])
    return np.load(path, mmap_mode="r")


def _output(name: str, running: onnxruntime.InferenceSession, feed: zoo.Feed) -> NDArray[Any]:
    output = running.run(None, feed)[0]
    return output[feed["attention_mask"] == 1].mean(0, keepdims=True) if name == "minilm" else output


def _centred_energy(array: NDArray[Any]) -> float:
    return float(np.square(array - array.mean(-1, keepdims=True)).sum(dtype=np.float64))


def _task(name: str, feed: zoo.Feed, reference: NDArray[Any], actual: NDArray[Any]) -> float:
    if name == "distilgpt2":
        logits = actual[0, :-1] - actual[0, :-1].max(-1, keepdims=True)
        return float(np.mean(np.log(np.exp(logits).sum(-1)) - logits[np.arange(len(logits)), feed["input_ids"][0, 1:]]))
    if name == "minilm":
        return float(np.vdot(reference, actual) / np.linalg.norm(reference) / np.linalg.norm(actual))
    if name == "det":
        text, found = reference > 0.3, actual > 0.3
        return float((text & found).sum() / (text | found).sum())
    return float(np.mean(reference.argmax(-1) == actual.argmax(-1)))


def _average(name: str, tasks: list[float]) -> float:
    return float(np.exp(np.mean(tasks)) if name == "distilgpt2" else np.mean(tasks))
