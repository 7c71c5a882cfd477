"""Make a model fail, and not give wrong answers, for a value of an input whose branch was folded away."""

from collections.abc import Mapping

import numpy as np
from onnx import TensorProto

from calib.core.encoding import Array
from calib.quant.graph.model import ModelGraph, operation


def guard(graph: ModelGraph, decided: Mapping[str, Array]) -> None:
    """Add a Reshape that is impossible for any other value. An output depends on it, so no runtime can drop it."""
    main = graph.main
    outputs = [name for name, kind in zip(main.outputs, main.output_types, strict=True) if kind.HasField("tensor_type")]
    last = next((node for name in outputs if (node := graph.producer(name)) and node.outputs[0] == name), None)
    for name, value in decided.items():
        zero = _zero_if_equal(graph, name, value)
        if last:
            unchecked, last = last, graph.follow(last, "unchecked", "Reshape")
            shape = graph.compute("Shape", unchecked.outputs[:1], f"{name}_shape", main)
            graph.set_input(last, 1, graph.compute("Add", [shape, zero], f"{name}_shape", main))


def _zero_if_equal(graph: ModelGraph, name: str, value: Array) -> str:
    """[0], reshaped to one element if the input has this value, and to two otherwise."""
    main = graph.main
    same = graph.compute("Equal", [name, graph.add_constant(f"{name}_wanted", value)], f"{name}_same", main)
    differs = graph.compute("Not", [same], f"{name}_differs", main)
    flags = graph.compute("Cast", [differs], f"{name}_flags", main, to=TensorProto.FLOAT)
    flag = graph.compute("ReduceMax", [flags], f"{name}_flag", main, keepdims=0)
    extra = graph.compute("Cast", [flag], f"{name}_extra", main, to=TensorProto.INT64)
    size = graph.compute("Add", [graph.add_constant("one", np.ones(1, np.int64)), extra], f"{name}_size", main)
    inputs, zero = [graph.add_constant("zero", np.zeros(1, np.int64)), size], graph.fresh(f"{name}_checked")
    graph.add(operation("Reshape", inputs, zero, f"this model was quantized for {name}={value.tolist()} alone"), main)
    # OpenVINO sees that this can only be zero, and drops it. With `extra`, the output's own Reshape fails there.
    return graph.compute("Add", [zero, extra], f"{name}_zero", main)
