"""A generated network of any depth and width, for the benchmarks of how the quantizer's costs grow."""

from pathlib import Path

import numpy as np
import onnx
from onnx import external_data_helper, helper, numpy_helper


def write(layers: int, shape: tuple[int, ...], folder: Path, rng: np.random.Generator) -> Path:
    """Blocks `x + Relu(x V) W` on the input "x0", which has `shape`. Only one weight is ever in memory."""
    nodes, weights = [], []
    blocks, width = layers // 2, shape[-1]
    for at in range(blocks):
        nodes += [
            helper.make_node("MatMul", [f"x{at}", f"v{at}"], [f"hidden{at}"]),
            helper.make_node("Relu", [f"hidden{at}"], [f"active{at}"]),
            helper.make_node("MatMul", [f"active{at}", f"w{at}"], [f"update{at}"]),
            helper.make_node("Add", [f"x{at}", f"update{at}"], [f"x{at + 1}"]),
        ]
        # The small updates keep the signal's size through any number of blocks.
        for name, gain in ((f"v{at}", width**-0.5), (f"w{at}", (width * blocks) ** -0.5)):
            weight = numpy_helper.from_array(rng.standard_normal((width, width), np.float32) * gain, name)
            external_data_helper.set_external_data(weight, f"{layers}x{width}.data")
            external_data_helper.save_external_data(weight, str(folder))
            weight.ClearField("raw_data")
            weights.append(onnx.TensorProto.FromString(weight.SerializeToString()))  # Clearing alone frees nothing.
    first, last = (helper.make_tensor_value_info(f"x{at}", onnx.TensorProto.FLOAT, shape) for at in (0, blocks))
    graph = helper.make_graph(nodes, "residual", [first], [last], weights)
    model = folder / f"{layers}x{width}.onnx"
    onnx.save(helper.make_model(graph, opset_imports=[helper.make_opsetid("", 17)], ir_version=9), model)
    return model
