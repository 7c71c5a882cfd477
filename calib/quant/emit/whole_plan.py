"""Hand a whole plan to another toolchain, such as Qualcomm's SDK: a float model, and AIMET encodings for it.

The model is smoothed, its biases are corrected, and its weights already lie on their levels. So a tool that rounds
them to the nearest level finds calib's integers again.
"""

from dataclasses import replace
from typing import NamedTuple

import numpy as np

from calib.core.encoding import Encoding
from calib.exec.graph import operators
from calib.exec.graph.nodes import Node
from calib.io.exports.aimet import AimetEncoding
from calib.quant.graph.constant import Constant
from calib.quant.graph.model import ModelGraph
from calib.quant.integer import encodings
from calib.quant.plan import QuantPlan, RoundedWeights


class WholePlan(NamedTuple):
    """Conversions and int32 biases have no encodings here, since each toolchain derives its own."""

    graph: ModelGraph
    activations: list[AimetEncoding]
    parameters: list[AimetEncoding]


def emit(plan: QuantPlan) -> WholePlan:
    """For a target on which every operator runs in integers. The plan is left as it was."""
    graph, twins = plan.graph.copy()
    found = WholePlan(graph, [_described(name, plan.encoding(name)) for name in plan.edges], [])
    names: dict[RoundedWeights, str] = {}

    def store(node: Node, position: int, rounded: RoundedWeights, listed: list[AimetEncoding]) -> None:
        if rounded not in names:
            encoding, integers = rounded.encoding, rounded.integers
            values = Constant(integers.shape, np.dtype(np.float32), lambda: encoding.dequantize(integers.load()))
            names[rounded] = graph.add_constant(f"{node.inputs[position]}_rounded", values)
            listed.append(_described(names[rounded], encoding))
        graph.set_input(node, position, names[rounded])

    for planned, decided in plan.layers.items():
        layer = replace(planned, graph=graph, node=twins[planned.node])
        if decided.bias_shift is not None:
            layer.add_bias(decided.bias_shift)
        if decided.weights:
            store(layer.node, layer.side, decided.weights, found.parameters)
    for node, forms in plan.constants.items():
        values = {position: graph.constants[twins[node].inputs[position]].load() for position in forms}
        # AIMET counts the constants of other operators, such as Add and Mul, as activations.
        listed = found.parameters if node.operator in operators.NORMALIZATIONS else found.activations
        for position, rounded in encodings.of_constants(plan, node, values).items():
            if rounded.encoding.bits < 32:
                store(twins[node], position, rounded, listed)
    graph.prune()
    return found


def _described(name: str, encoding: Encoding) -> AimetEncoding:
    least = np.iinfo(encoding.dtype).min
    offsets = least - encoding.zero_point.astype(np.int64).ravel()
    return AimetEncoding(
        name, encoding.bits, least < 0, encoding.scale.ravel().tolist(), offsets.tolist(), encoding.axis
    )
