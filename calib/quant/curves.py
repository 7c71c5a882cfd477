"""Work back through an activation function: which values it tells apart, and how wide each channel was before it.

HardSwish gives zero for anything under -3, so levels spent down there are wasted. Exporters spell such functions in
many ways, so the operations are run on a sweep of values, not recognized.
"""

from dataclasses import dataclass, replace

import numpy as np
from onnx import TensorProto, TypeProto, helper

from calib.core.ranges import Range
from calib.exec.graph.nodes import Graph, Node
from calib.exec.run.runtime import Runtime
from calib.quant.network import Array, Network
from calib.quant.observed import Channels
from calib.quant.running import Session

_POINTWISE = {
    *("Add", "Sub", "Mul", "Div", "Pow", "Neg", "Min", "Max", "Erf", "Exp", "Tanh", "Sigmoid", "Softplus"),
    *("Relu", "Clip", "Elu", "Selu", "Celu", "Gelu", "Mish", "Swish", "HardSigmoid", "HardSwish"),
    *("com.microsoft.Gelu", "com.microsoft.QuickGelu"),
}
_SWEEP = 2049
_TOLERANCE = 1e-4
"""A function is flat while it stays within this of its last value, or this share of its span if that is under 1."""


@dataclass(frozen=True)
class Curve:
    """What the model makes of each value of a tensor."""

    sweep: Array
    results: list[str]
    """The tensors through which alone it goes on."""
    values: Array
    """(results, sweep)."""

    @property
    def narrowed(self) -> Range:
        """The part of the sweep beyond which the model cannot tell one value from another."""
        first, last = _flat_length(self.values) - 1, _SWEEP - _flat_length(self.values[:, ::-1])
        low, high = self.sweep[[first, last] if first < last else [0, -1]].tolist()
        return low, high

    def before(self, after: Channels) -> Channels | None:
        """The tensor's channels, from those of its one result. None unless the function ends at its highest."""
        values, margin = self.values[0], _TOLERANCE * np.ptp(self.values)
        if len(self.results) > 1 or values[-1] < values.max():
            return None
        # From the bottom of any dip on, the function rises. A channel that rose and never reached that lies past it.
        dip = int(values.argmin())
        rising, sweep = np.maximum.accumulate(values[dip:]), self.sweep[dip:]
        high = sweep[np.searchsorted(rising, after.high, "right").clip(max=len(sweep) - 1)]
        low = sweep[(np.searchsorted(rising, after.low) - 1).clip(0)]
        past = (after.low > values[dip] + margin) & (after.high > values[0] + margin)
        return replace(after, low=np.where(past, low, self.sweep[0]).astype(float), high=high.astype(float))


def trace(network: Network, readers: dict[str, list[Node]], name: str, whole: Range) -> Curve | None:
    """Over `whole`, for a tensor that nothing but an activation function reads."""
    nodes, results = _function(network, readers, name)
    if name in results or not nodes:
        return None
    sweep = np.linspace(*whole, _SWEEP, dtype=np.float32)
    vector = helper.make_tensor_type_proto(TensorProto.FLOAT, [None])
    graph = Graph([name], results, nodes, input_types=[vector], output_types=[TypeProto()] * len(results))
    constants = {read: network.weights[read] for node in nodes for read in node.reads if read in network.weights}
    session = Session(replace(network, main=graph, weights=constants), Runtime(), optimize=False)
    values = np.array([each.reshape(-1) for each in session.run({name: sweep}).values()])
    return Curve(sweep, results, values) if np.isfinite(values).all() else None


def _function(network: Network, readers: dict[str, list[Node]], name: str) -> tuple[list[Node], list[str]]:
    """The operations that depend on nothing but one value of the tensor, and those of their results that go on."""
    names, nodes = [name], []
    for known in names:
        for node in readers[known]:
            scalars = [read in network.weights and network.weights[read].size == 1 for read in node.reads]
            alone = all(scalar or read in names for read, scalar in zip(node.reads, scalars, strict=True))
            if node.operator in _POINTWISE and alone and node not in nodes:
                nodes.append(node)
                names.append(node.outputs[0])
    return nodes, [known for known in names if not set(nodes).issuperset(readers[known])]


def _flat_length(curves: Array) -> int:
    tolerance = _TOLERANCE * np.ptp(curves, axis=1, keepdims=True).clip(max=1)
    return int((np.abs(curves - curves[:, :1]) <= tolerance).all(axis=0).cumprod().sum())
