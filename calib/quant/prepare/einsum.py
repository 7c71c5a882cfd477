"""Spell an Einsum that is a dense layer, as Keras and JAX export those, as a MatMul, which has an integer form."""

import math

import numpy as np

from calib.exec.graph.nodes import Node
from calib.quant.graph.model import ModelGraph, set_attributes


def to_matmuls(graph: ModelGraph) -> None:
    """Rewrite in place each Einsum whose weights replace the last axes of its input with new ones."""
    for node in graph.nodes():
        if node.operator == "Einsum" and len(node.inputs) == 2 and len(graph.computed(node)) == 1:
            _rewrite(graph, node)


def _rewrite(graph: ModelGraph, node: Node) -> None:
    operands, arrow, result = node.attribute("equation").decode().replace(" ", "").partition("->")
    side = int(node.inputs[1] in graph.constants)
    source, name = node.inputs[1 - side], node.inputs[side]
    given, held, weight = operands.split(",")[1 - side], operands.split(",")[side], graph.constants[name]
    summed, new = "".join(a for a in given if a in held), "".join(a for a in result if a in held)
    leading = given.removesuffix(summed)
    dense = arrow and summed and new and given.endswith(summed) and result == leading + new
    if not dense or sorted(summed + new) != sorted(set(held)) or len(held) != weight.ndim or "." in held:
        return
    ordered = weight.transposed([held.index(axis) for axis in summed + new])
    summed_sizes, new_sizes = ordered.shape[: len(summed)], ordered.shape[len(summed) :]
    if weight.dtype != np.float32 or 1 in summed_sizes:
        return  # An axis of size 1 would broadcast, which it does not in a MatMul.
    matrix = ordered.reshaped((math.prod(summed_sizes), math.prod(new_sizes)))

    def shape(tensor: str, dropped: int, sizes: tuple[int, ...]) -> str:
        """The tensor's shape, with its last `dropped` sizes replaced."""
        home, ends = graph.home(node), [graph.add_constant("end", np.array([end])) for end in (0, -dropped)]
        kept = graph.compute("Slice", [graph.compute("Shape", [tensor], f"{tensor}_shape", home), *ends], "kept", home)
        return graph.compute("Concat", [kept, graph.add_constant("sizes", np.array(sizes))], "shape", home, axis=0)

    rows = source
    if len(summed) > 1:
        flat = shape(source, len(summed), matrix.shape[:1])
        rows = graph.compute("Reshape", [source, flat], f"{source}_rows", graph.home(node))
    node.operator = "MatMul"
    set_attributes(node, equation=None)
    graph.set_inputs(
        node, [rows, name if held == summed + new and weight.ndim == 2 else graph.add_constant(name, matrix)]
    )
    if len(new) > 1:
        output = node.outputs[0]
        graph.follow(node, "product", "Reshape", [shape(source, len(summed), new_sizes)])
        graph.aliases[node.outputs[0]] = [output, *graph.aliases.get(output, ())]
