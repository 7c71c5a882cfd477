"""Rewrites of a finished model that several targets share."""

import numpy as np

from calib.exec.graph.nodes import Node
from calib.quant.graph.model import ModelGraph
from calib.quant.graph.proto import Shapes


def rounds_within(graph: ModelGraph, rounding: Node, function: Node) -> bool:
    """Whether a QuantizeLinear has no level beyond the bounds of a Relu or a Clip. Computed bounds do not count."""
    scale, zero_point = (graph.constants[name].load() for name in rounding.inputs[1:3])
    levels, (low, high) = np.iinfo(zero_point.dtype), graph.bounds(function)
    return bool(np.rint(low / scale) + zero_point <= levels.min and np.rint(high / scale) + zero_point >= levels.max)


def drop_absorbed_functions(graph: ModelGraph, shapes: Shapes) -> None:
    """Remove each Relu or Clip whose work the rounding after it does, so that the operation before it ends in a Q."""
    for node in graph.nodes():
        if node.operator not in ("Relu", "Clip") or graph.only_reader(node.inputs[0]) is not node:
            continue
        source, rounding = graph.producer(node.inputs[0]), graph.only_reader(node.outputs[0])
        if not source or source.operator == "DequantizeLinear" or source.outputs[0] != node.inputs[0]:
            continue
        if not rounding or rounding.operator != "QuantizeLinear" or graph.computed(node) != node.inputs[:1]:
            continue
        if rounds_within(graph, rounding, node):
            graph.remove(node)
            graph.set_output(source, node.outputs[0])
