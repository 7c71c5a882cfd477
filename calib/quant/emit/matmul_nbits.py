"""Write weights that are rounded in blocks as MatMulNBits, and such tables as GatherBlockQuantized."""

import numpy as np

from calib.core.encoding import Array
from calib.quant.graph.constant import Constant
from calib.quant.graph.layers import Layer
from calib.quant.graph.model import ModelGraph, replace_attributes, set_attributes
from calib.quant.plan import RoundedWeights

_INT8_KERNEL, _FLOAT_KERNEL = 4, 0
"""Values of accuracy_level. The first rounds each block of the input to 8 bits, with a scale that it finds itself."""


class BlockEmitter:
    """Layers that share weights, such as a head and its table, read the same initializers."""

    def __init__(self, graph: ModelGraph) -> None:
        self.graph = graph
        self._stored: dict[RoundedWeights, list[str]] = {}

    def layer(self, layer: Layer, weights: RoundedWeights, rounds_input: bool) -> None:
        """Rewrite one operation."""
        graph, node, encoding = self.graph, layer.node, weights.encoding
        assert encoding.block
        graph.opsets.setdefault("com.microsoft", 1)
        stored, rows, columns = self._store(layer, weights.transpose_of or weights), layer.outputs, layer.inputs
        replace_attributes(node)
        set_attributes(node, bits=encoding.bits, block_size=encoding.block.size)
        if layer.kind == "table":
            return self._look_up(layer, stored, rows, columns, encoding.block.size)
        bias = list(filter(None, node.inputs[2:]))
        node.operator = "com.microsoft.MatMulNBits"
        set_attributes(node, K=columns, N=rows, accuracy_level=_INT8_KERNEL if rounds_input else _FLOAT_KERNEL)
        graph.set_inputs(node, [layer.input, *stored])
        if bias:
            graph.set_input(node, 5, bias[0])

    def _store(self, layer: Layer, weights: RoundedWeights) -> list[str]:
        """The integers as (outputs, blocks, bytes), the scales, and for 4 bits the zero points. At 8 they are 128."""
        if weights not in self._stored:
            encoding, name = weights.encoding, layer.weight_name
            assert encoding.block
            (axis, size), bits = encoding.block, encoding.bits
            scale = encoding.scale.swapaxes(axis, 1)
            shape = (*scale.shape, size * bits // 8)

            def integers() -> Array:
                return _packed(weights.integers.load().swapaxes(axis, 1), scale.shape[1] * size, bits).reshape(shape)

            parts = {
                "quantized": Constant(shape, np.dtype(np.uint8), integers),
                "scales": Constant.of(scale).astype(layer.weight.dtype.type),
            }
            if bits == 4:
                even = scale.shape[1] + scale.shape[1] % 2
                parts["zero_points"] = Constant.of(_packed(encoding.zero_point.swapaxes(axis, 1), even, bits))
            self._stored[weights] = [self.graph.add_constant(f"{name}_{role}", each) for role, each in parts.items()]
        return self._stored[weights]

    def _look_up(self, layer: Layer, stored: list[str], rows: int, columns: int, size: int) -> None:
        graph, node = self.graph, layer.node
        shape = graph.add_constant("rows", np.array([rows, -1]))
        table = graph.compute("Reshape", [stored[0], shape], f"{stored[0]}_rows", graph.main)
        node.operator = "com.microsoft.GatherBlockQuantized"
        set_attributes(node, gather_axis=0, quantize_axis=1)
        graph.set_inputs(node, [table, layer.input, stored[1]])
        if columns % size:
            bounds = [graph.add_constant("bound", np.array([each])) for each in (0, columns, -1)]
            graph.follow(node, "padded", "Slice", bounds)


def _packed(integers: Array, columns: int, bits: int) -> Array:
    """Rows padded to so many columns. Two 4-bit integers share a byte, the first in its low half."""
    if integers.shape[1] < columns:
        integers = np.pad(integers, [(0, 0), (0, columns - integers.shape[1])])
    return np.ascontiguousarray(integers[:, ::2] | integers[:, 1::2] << 4 if bits == 4 else integers)
