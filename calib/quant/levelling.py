"""Divide a layer's input by its own peak, where one range cannot serve both loud and quiet samples, as in audio.

The layer is linear, so the peak is multiplied back after it. Its input and weights are still 8 bits with fixed scales.
"""

import numpy as np

from calib.core.ranges import Range
from calib.quant.layers import Layer
from calib.quant.network import Network, along, operation

QUIET = 0.1
"""A tensor is levelled if a quarter of its samples peak below this share of the loudest."""


def level(network: Network, readers: list[Layer], whole: Range) -> tuple[str, Range]:
    """Rewrite the layers, which read one tensor along one axis and take a bias. Give their new input and its range."""
    first = readers[0]
    name, axis = first.input, first.channel_axis or -1
    size, largest, peak, levelled = (network.fresh(f"{name}_{step}") for step in ("size", "max", "peak", "levelled"))
    axes = list(range(axis, 0))
    if network.opsets[""] < 18:
        reduction = operation("ReduceMax", [size], largest, axes=axes)
    else:
        reduction = operation("ReduceMax", [size, network.add_weight(f"{largest}_axes", np.array(axes))], largest)
    least = network.add_weight(f"{peak}_least", np.array(max(-whole[0], whole[1]) * 1e-6, np.float32))
    steps = [operation("Abs", [name], size), reduction, operation("Max", [largest, least], peak)]
    network.insert(*steps, operation("Div", [name, peak], levelled))
    for layer in readers:
        node, result = layer.node, layer.node.outputs[0]
        node.inputs[0], node.outputs[0] = levelled, network.fresh(f"{result}_levelled")
        if any(node.inputs[2:]):
            bias = network.add_weight(f"{result}_bias", along(network.weights[node.inputs.pop()], axis, -axis))
            restored = network.fresh(f"{result}_restored")
            network.insert(
                operation("Mul", [node.outputs[0], peak], restored), operation("Add", [restored, bias], result)
            )
        else:
            network.insert(operation("Mul", [node.outputs[0], peak], result))
    return levelled, (-1.0 if whole[0] < 0 else 0.0, 1.0)
