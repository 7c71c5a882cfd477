"""What a recording should find, worked out the slow way and with none of calib's code."""

from pathlib import Path
from typing import Any

import numpy as np
import onnx
import onnxruntime
from numpy.typing import NDArray
from zoo import Feed

Values = list[NDArray[Any]]
"""One tensor's array on each sample."""


def float_tensors(path: Path, feeds: list[Feed]) -> dict[str, Values]:
    """Expose every tensor of the main graph, and run it with no optimization."""
    model = onnx.load(path)
    exposed = {output.name for output in model.graph.output}
    hidden = [name for node in model.graph.node for name in node.output if name and name not in exposed]
    model.graph.output.extend(onnx.ValueInfoProto(name=name) for name in hidden)
    options = onnxruntime.SessionOptions()
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    session = onnxruntime.InferenceSession(model.SerializeToString(), options, providers=["CPUExecutionProvider"])
    names = [output.name for output in session.get_outputs()]
    tensors: dict[str, Values] = {}
    for feed in feeds:
        for name, value in [*feed.items(), *zip(names, session.run(names, feed), strict=True)]:
            if isinstance(value, np.ndarray) and value.dtype.kind == "f":
                tensors.setdefault(name, []).append(value)
    return tensors


def channel_axes(path: Path) -> dict[str, int]:
    """For each tensor that is multiplied by constant weights, the input-channel axis of its first such consumer."""
    graph = onnx.load(path).graph
    constants = {"", *(initializer.name for initializer in graph.initializer)}
    axes: dict[str, int] = {}
    for node in graph.node:
        if constants.issuperset(node.input):
            constants.update(node.output)
        elif node.op_type in ("Conv", "ConvTranspose", "MatMul", "Gemm"):
            data, weights = node.input[:2]
            transposed = any(attribute.name == "transA" and attribute.i for attribute in node.attribute)
            if weights in constants and data not in constants:
                axes.setdefault(data, -1 if node.op_type == "MatMul" else 0 if transposed else 1)
    return axes


def extremes(array: NDArray[Any], axis: int | None = None) -> NDArray[np.float64]:
    """The least and greatest finite value, NaN if there is none: shape (2,), or (channels, 2) along `axis`."""
    finite = np.where(np.isfinite(array), array, np.nan)
    rows = finite.reshape(-1) if axis is None else np.moveaxis(finite, axis, 0).reshape(array.shape[axis], -1)
    sides = [side.reduce(rows, axis=-1, initial=np.nan) for side in (np.fmin, np.fmax)]
    return np.stack(sides, axis=-1).astype(np.float64)
