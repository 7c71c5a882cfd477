"""Decide which tensors are rounded, and which of their readers see the rounded values.

A layer's input must be rounded. Every other rounding costs accuracy, so it is made only where it lets the runtime stay
in integers: after a convolution, and on a sum of rounded tensors.
"""

from collections.abc import Container
from typing import NamedTuple

from calib.exec.graph.nodes import Node
from calib.quant.layers import Layer
from calib.quant.network import OUTSIDE, Network
from calib.quant.targets import Target

MOVING = {"MaxPool", "Reshape", "Flatten", "Transpose", "Squeeze", "Unsqueeze"}
"""These give values of their first input, so what was rounded before them needs no other rounding after."""


class Placement(NamedTuple):
    """Where Q/DQ pairs go."""

    readers: dict[str, list[Node]]
    """For each tensor that has a pair, the operations that read it through that."""
    grids: dict[str, str]
    """For each tensor that nothing sees unrounded, the one whose range it is rounded to."""


def place(network: Network, layers: list[Layer], target: Target, usable: Container[str]) -> Placement:
    """Place pairs for `layers`. `usable` holds the tensors that have a range."""
    readers = network.readers()
    points: dict[str, list[Node]] = {}
    for layer in layers:
        points.setdefault(layer.input, []).append(layer.node)
    convolutions = {layer.node for layer in layers if layer.node.operator == "Conv" and not target.fuses_outputs}
    # A range that starts at zero does a Relu's work, and a symmetric one cannot.
    moving, fused = (MOVING | {"Relu"}, ()) if target.symmetric else (MOVING, ("Relu", "Clip"))
    grids: dict[str, str] = {}
    for node in network.main.walk():
        if node.operator in moving and node.inputs[0] in grids:
            grids[node.outputs[0]] = grids[node.inputs[0]]
        elif node in convolutions or (node.operator == "Add" and grids.keys() >= set(node.inputs)):
            name = node.outputs[0]
            if len(readers[name]) == 1 and readers[name][0].operator in fused and readers[name][0].inputs[0] == name:
                name = readers[name][0].outputs[0]
            if name in usable and OUTSIDE not in readers[name] and (node in convolutions or name in points):
                grids[name], points[name] = name, list(dict.fromkeys(readers[name]))
    return Placement(points, grids)
