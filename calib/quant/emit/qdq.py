"""The emitter: write a plan's encodings into a copy of its graph, as QuantizeLinear and DequantizeLinear nodes."""

from collections.abc import Callable
from dataclasses import replace

import numpy as np
from onnx import TensorProto

from calib.core.encoding import Array, Encoding
from calib.exec.graph.nodes import Graph, Node
from calib.quant.emit import integer_graph
from calib.quant.emit.matmul_nbits import BlockEmitter
from calib.quant.graph.constant import Constant, along
from calib.quant.graph.layers import Layer
from calib.quant.graph.model import ModelGraph
from calib.quant.plan import QuantPlan, RoundedWeights

_QUIETEST = 1e-20
"""The least peak that a tensor is divided by, so that zeros stay zeros."""


def emit(plan: QuantPlan) -> ModelGraph:
    """The quantized model. The plan is left as it was."""
    graph, twins = plan.graph.copy()
    emitter, blocks = Emitter(plan, graph), BlockEmitter(graph)
    for planned, decided in plan.layers.items():
        layer = replace(planned, graph=graph, node=twins[planned.node])
        if decided.bias_shift is not None:
            layer.add_bias(decided.bias_shift)
        if decided.weights and decided.block_bits:
            blocks.layer(layer, decided.weights, plan.rounds_own_input(planned))
        elif decided.weights:
            emitter.layer(layer, plan.input_encoding(planned) if decided.mode == "integer" else None, decided.weights)
    if plan.target.all_integer:
        integer_graph.write(emitter, twins)
    else:
        for name, edge in plan.edges.items():
            emitter.activation(name, plan.encoding(name), [twins[reader] for reader in edge.readers])
    for workaround in plan.target.workarounds:
        workaround(graph, plan.shapes)
    graph.prune()
    return graph


class Emitter:
    """Each graph gets its own Q/DQ nodes, since a runtime fuses them only with a neighbour in the same graph."""

    def __init__(self, plan: QuantPlan, graph: ModelGraph) -> None:
        self.plan, self.graph = plan, graph
        self._made: dict[tuple[object, ...], str] = {}

    def activation(self, name: str, encoding: Encoding, readers: list[Node]) -> None:
        graph = self.graph
        parameters = self.parameters(name, encoding)
        for home in dict.fromkeys(map(graph.home, readers)):
            source = name
            if encoding.dynamic:
                source = graph.compute("Div", [name, self._peak(name, encoding, home)], f"{name}_relative", home)
            rounded = graph.round_trip(source, parameters, name, home)
            graph.reroute(name, rounded, [reader for reader in readers if graph.home(reader) is home])

    def layer(self, layer: Layer, source: Encoding | None, weights: RoundedWeights) -> None:
        graph, target = self.graph, self.plan.target
        if source and source.dynamic:
            self._restore_peak(layer, source)
        elif source and (bias := layer.bias) is not None and target.integer_bias:
            self._integer_bias(layer, bias, source.scale * weights.encoding.scale.reshape(-1))
        has_kernel = source and layer.side == 1 and (layer.regular or layer.convolves)
        if source and source.bits > 8 and graph.home(layer.node) is not graph.main:
            has_kernel = False  # In a body, ONNX Runtime fails to load a 16-bit product with dequantized weights.
        one_axis = weights.encoding.axis is not None or weights.encoding.scale.size == 1
        if layer.kind == "table" and target.folds_casts:
            self._look_up(layer, weights)
        elif has_kernel or (one_axis and not target.folds_casts):
            graph.set_input(
                layer.node, layer.side, self.dequantized(layer.weight_name, weights, graph.home(layer.node))
            )
        else:
            graph.set_input(layer.node, layer.side, self._cast(layer.weight_name, weights))

    def _once(self, key: tuple[object, ...], make: Callable[[], str]) -> str:
        """What several readers share is written for the first of them."""
        if key not in self._made:
            self._made[key] = make()
        return self._made[key]

    def _constant(self, name: str, owner: object, role: str, values: Array | Constant) -> str:
        return self._once((owner, role), lambda: self.graph.add_constant(f"{name}_{role}", values))

    def _integers(self, name: str, weights: RoundedWeights) -> str:
        if not weights.transpose_of:
            return self._constant(name, weights, "quantized", weights.integers)
        graph, table = self.graph, self._integers(name, weights.transpose_of)
        return self._once((weights, "tied"), lambda: graph.compute("Transpose", [table], name, graph.main, perm=[1, 0]))

    def parameters(self, name: str, encoding: Encoding) -> list[str]:
        """The names of an encoding's scale and zero point."""
        shape = (-1,) if encoding.scale.size > 1 else ()
        values = {"scale": encoding.scale, "zero_point": encoding.zero_point}
        return [self._constant(name, encoding, role, array.reshape(shape)) for role, array in values.items()]

    def dequantized(self, name: str, weights: RoundedWeights, home: Graph) -> str:
        """The name of a constant's real values, as a DequantizeLinear gives them."""
        inputs = [
            self._integers(name, weights),
            *self.parameters(name, weights.encoding),
        ]
        axis = {} if weights.encoding.axis is None else {"axis": weights.encoding.axis}
        return self._once(
            (weights, home), lambda: self.graph.compute("DequantizeLinear", inputs, f"{name}_dequantized", home, **axis)
        )

    def _cast(self, name: str, weights: RoundedWeights) -> str:
        """ONNX Runtime works this out once, when it loads the model, but would run a DequantizeLinear on every call."""
        graph, integers = self.graph, self._integers(name, weights)

        def make() -> str:
            levels = graph.compute("Cast", [integers], f"{name}_levels", graph.main, to=TensorProto.FLOAT)
            scales = self._constant(name, weights, "scales", weights.encoding.scale)
            return graph.compute("Mul", [levels, scales], f"{name}_dequantized", graph.main)

        return self._once((weights, "cast"), make)

    def _look_up(self, layer: Layer, weights: RoundedWeights) -> None:
        """Convert only the rows that are looked up, so that the table stays small in memory too."""
        graph, node, name = self.graph, layer.node, layer.weight_name
        every = self._constant(name, weights, "scales", weights.encoding.scale)
        scales = graph.compute("Gather", [every, layer.input], f"{layer.output}_scales", graph.home(node))
        graph.set_input(node, 0, self._integers(name, weights))
        graph.follow(graph.follow(node, "rows", "Cast", to=TensorProto.FLOAT), "levels", "Mul", [scales])

    def _integer_bias(self, layer: Layer, bias: Array, scale: Array) -> None:
        encoding = Encoding.of_scale(scale, "int32", 2**31 - 1)
        rounded = RoundedWeights(encoding, Constant.of(encoding.quantize(bias)))
        self.graph.set_input(
            layer.node, 2, self.dequantized(layer.node.inputs[2], rounded, self.graph.home(layer.node))
        )

    def _peak(self, name: str, encoding: Encoding, home: Graph) -> str:
        """The largest magnitude along the encoding's axes, as the running model finds it."""
        graph, axes = self.graph, list(encoding.dynamic)

        def make() -> str:
            sizes = name if encoding.range[0] == 0 else graph.compute("Abs", [name], f"{name}_sizes", home)
            if graph.opsets[""] < 18:
                largest = graph.compute("ReduceMax", [sizes], f"{name}_largest", home, axes=axes)
            else:
                inputs = [sizes, graph.add_constant("axes", np.array(axes))]
                largest = graph.compute("ReduceMax", inputs, f"{name}_largest", home)
            least = self._constant("peak", None, "least", np.array(_QUIETEST, np.float32))
            return graph.compute("Max", [largest, least], f"{name}_peak", home)

        return self._once((name, home), make)

    def _restore_peak(self, layer: Layer, source: Encoding) -> None:
        """A layer is linear up to its bias, so the peak that its input was divided by is multiplied back there."""
        graph, node, bias = self.graph, layer.node, layer.bias
        axis = layer.output_axis or -1
        graph.set_inputs(node, node.inputs[:2])
        restored = graph.follow(node, "relative", "Mul", [self._peak(layer.input, source, graph.home(node))])
        if bias is not None:
            added = graph.add_constant(f"{restored.outputs[0]}_bias", along(bias, axis, -axis))
            graph.follow(restored, "product", "Add", [added])
