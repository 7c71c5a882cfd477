"""The uses of weights, seen in one layout whatever the operator."""

import math
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Literal

import numpy as np

from calib.core.encoding import Array
from calib.core.histogram import Floats
from calib.exec.graph import operators
from calib.exec.graph.nodes import Node
from calib.exec.graph.operators import LayerAxes
from calib.quant.graph.constant import Constant, along, channel_vector
from calib.quant.graph.model import ModelGraph, label

LEAST_TABLE_SIDE = 16
"""In a table with fewer rows or columns, the scales would take back much of the saving."""


@dataclass(frozen=True, eq=False)
class Layer:
    """An operation and one constant operand of it. A recurrent operation has two, and so is two layers."""

    graph: ModelGraph
    node: Node
    side: int
    """The position of the weights among the inputs."""
    kind: Literal["product", "table", "recurrent", "other"]
    """A product is a convolution or a matrix product. "other" is a fused operator, whose layout may be unknown."""
    axes: LayerAxes

    @property
    def name(self) -> str:
        """What the user's file calls the operation."""
        return label(self.node)

    @property
    def input(self) -> str:
        """The tensor that the weights meet; for a table, the indices."""
        return self.node.inputs[0 if self.side else 1]

    @property
    def output(self) -> str:
        """The operation's first output."""
        return next(filter(None, self.node.outputs))

    @property
    def weight_name(self) -> str:
        """Several layers may share it."""
        return self.node.inputs[self.side]

    @property
    def weight(self) -> Constant:
        """In the operator's own layout."""
        return self.graph.constants[self.weight_name]

    @property
    def convolves(self) -> bool:
        """Whether it is a Conv or a ConvTranspose."""
        return self.node.operator in operators.CONVOLUTIONS

    @property
    def summed_axes(self) -> tuple[int, ...]:
        """The weights' axes that are summed into one output. One scale must serve all along them."""
        if self.convolves:
            return tuple(axis for axis in range(self.weight.ndim) if axis != self.axes.weight_output)
        return (self.axes.weight_input,)

    @property
    def regular(self) -> bool:
        """Whether each weight joins one input channel to one output channel, so that `kernel` and the rest apply."""
        if self.kind != "product" or self.axes.weight_output is None:
            return False
        if self.node.operator == "ConvTranspose":
            return self.axes.groups == 1
        return self.convolves or self.weight.ndim == 2

    @property
    def input_axis(self) -> int:
        """The input's axis of channels, counted from the end."""
        return self._from_end(self.axes.activation)

    @property
    def output_axis(self) -> int | None:
        """The output's axis of channels, counted from the end. None if they stay inside the operator."""
        return None if self.axes.output is None else self._from_end(self.axes.output)

    @property
    def inputs(self) -> int:
        """How many channels the input has."""
        return self.weight.shape[self.axes.weight_input] * (self.axes.groups if self.node.operator == "Conv" else 1)

    @property
    def outputs(self) -> int:
        """How many channels the output has."""
        size = 1 if self.axes.weight_output is None else self.weight.shape[self.axes.weight_output]
        return size * (self.axes.groups if self.node.operator == "ConvTranspose" else 1)

    @property
    def taps(self) -> int:
        """How many positions of the input a weight matrix reaches."""
        return math.prod(self.weight.shape[2:]) if self.convolves else 1

    @property
    def overlap(self) -> float:
        """The share of the taps that meet any one output. Under 1 only for a ConvTranspose with strides."""
        return 1 / math.prod(self.node.attribute("strides", [1])) if self.node.operator == "ConvTranspose" else 1.0

    @property
    def pads(self) -> bool:
        """Whether zeros from beyond the input meet its weights, so that a shift of the input cannot be undone."""
        same = self.node.attribute("auto_pad", b"").startswith(b"SAME") and self.taps > 1
        return self.node.operator == "ConvTranspose" or same or any(self.node.attribute("pads", ()))

    def kernel(self, weight: Array) -> Array:
        """A view of the weights as (groups, outputs of a group, inputs of a group, taps)."""
        groups, weight = self.axes.groups, weight.swapaxes(0, self.axes.weight_output or 0)
        return weight.reshape(groups, len(weight) // groups, weight.shape[1], -1)

    def from_kernel(self, kernel: Array) -> Array:
        """Undo `kernel`."""
        shape = list(self.weight.shape)
        axis = self.axes.weight_output or 0
        shape[0], shape[axis] = shape[axis], shape[0]
        return kernel.reshape(shape).swapaxes(0, axis)

    def response(self, weight: Array, values: Floats) -> Floats:
        """What weights add to each output channel, on average, for one value at each input channel or at each tap."""
        kernel = self.kernel(weight.astype(np.float32, copy=False))
        groups, outputs, inputs, taps = kernel.shape
        values = np.broadcast_to(values.reshape(groups, inputs, -1), (groups, inputs, taps))
        sums = kernel.reshape(groups, outputs, -1) @ values.reshape(groups, -1, 1).astype(kernel.dtype)
        return np.asarray(sums.reshape(-1) * self.overlap, np.float64)

    def over_inputs(self, factors: Floats) -> Array:
        """One factor for each input channel, in a shape that broadcasts to the weights."""
        if self.node.operator != "Conv" or self.axes.groups == 1:
            return along(factors, self.axes.weight_input, self.weight.ndim)
        rows = np.repeat(factors.reshape(self.axes.groups, -1), self.outputs // self.axes.groups, axis=0)
        return rows.reshape(*rows.shape, *[1] * (self.weight.ndim - 2)).astype(np.float32)

    # Biases

    @property
    def takes_bias(self) -> bool:
        """Whether `add_bias` and `scale_outputs` apply."""
        if not self.regular or self.side == 0 or self.output_axis is None:
            return False
        own = self.node.inputs[2] if any(self.node.inputs[2:]) else None
        return own is None or (own in self.graph.constants and self.graph.constants[own].shape == (self.outputs,))

    @property
    def has_free_bias(self) -> bool:
        """Whether `add_bias` applies, and needs no new operation."""
        return self.takes_bias and (self.node.operator in operators.BIAS_INPUT or self.bias_adder() is not None)

    @property
    def bias(self) -> Array | None:
        """The bias that the operation itself adds, if it is a constant with one value for each channel."""
        return self.graph.value(self.node.inputs[2]) if self.takes_bias and any(self.node.inputs[2:]) else None

    def bias_adder(self) -> tuple[Node, int] | None:
        """The Add that gives a MatMul its bias, and the position of the bias among its inputs."""
        adder = self.graph.only_reader(self.output)
        if adder is None or adder.operator != "Add" or self.node.operator in operators.BIAS_INPUT:
            return None
        position = 1 - adder.inputs.index(self.output)
        bias = channel_vector(self.graph.constants.get(adder.inputs[position]), self.outputs, -1)
        return None if bias is None else (adder, position)

    def add_bias(self, shift: Floats) -> None:
        """Add a value to each output channel."""
        graph, name = self.graph, f"{self.output}_bias"
        if self.node.operator in operators.BIAS_INPUT:
            bias = shift if self.bias is None else self.bias + shift
            graph.set_input(self.node, 2, graph.add_constant(name, bias.astype(self.weight.dtype)))
        elif found := self.bias_adder():
            adder, position = found
            bias = graph.constants[adder.inputs[position]].load() + shift
            graph.set_input(adder, position, graph.add_constant(name, bias.astype(self.weight.dtype)))
        else:
            graph.follow(self.node, "product", "Add", [graph.add_constant(name, shift.astype(self.weight.dtype))])

    def scale_outputs(self, factors: Floats) -> None:
        """Multiply each output channel. The layer gets weights of its own."""
        graph = self.graph
        self.replace_weight(self.weight.scaled(along(factors, self.axes.weight_output or 0, self.weight.ndim)))
        if (bias := self.bias) is not None:
            graph.set_input(self.node, 2, graph.add_constant(self.node.inputs[2], (bias * factors).astype(bias.dtype)))

    def replace_weight(self, weight: Constant) -> None:
        """Give this layer other weights. They keep their name unless another operation reads them too."""
        if self.graph.readers(self.weight_name) == [self.node] and self.node.inputs.count(self.weight_name) == 1:
            self.graph.constants[self.weight_name] = weight
        else:
            self.graph.set_input(self.node, self.side, self.graph.add_constant(self.weight_name, weight))

    def _from_end(self, axis: int) -> int:
        # Only convolutions and Gemm count from the front, and their tensors have as many axes as their weights.
        return axis if axis < 0 else axis - self.weight.ndim


def of(graph: ModelGraph, node: Node) -> list[Layer]:
    """The layers of one operation."""
    floats = {
        position: graph.constants[name]
        for position, name in enumerate(node.inputs)
        if name in graph.constants and graph.constants[name].dtype.kind in "fV" and graph.constants[name].size
    }
    if node.operator in operators.WEIGHTED and len(sides := floats.keys() & {0, 1}) == 1:
        [side] = sides
        if axes := operators.layer_axes(node, side, floats[side].ndim):
            return [Layer(graph, node, side, "product", axes)]
    if node.operator in operators.RECURRENT:
        return [Layer(graph, node, side, "recurrent", LayerAxes(-1, -1, 2, 1)) for side in (1, 2) if side in floats]
    if node.operator == "Gather" and 0 in floats and not node.attribute("axis"):
        if floats[0].ndim == 2 and min(floats[0].shape) >= LEAST_TABLE_SIDE:
            return [Layer(graph, node, 0, "table", LayerAxes(-1, -1, 1, 0))]
    elif node.operator == "com.microsoft.EmbedLayerNormalization":
        tables = [side for side, constant in floats.items() if constant.ndim == 2]
        large = [side for side in tables if min(floats[side].shape) >= LEAST_TABLE_SIDE]
        return [Layer(graph, node, side, "other", LayerAxes(-1, None, 1, 0)) for side in large]
    elif node.operator in operators.ROTARY:
        return []
    elif node.operator in operators.WEIGHTED or node.operator == "Einsum" or "." in node.operator:
        matrices = [side for side, constant in floats.items() if sum(size > 1 for size in constant.shape) > 1]
        return [Layer(graph, node, side, "other", LayerAxes(-1, None, 0, None)) for side in matrices]
    return []


def find(graph: ModelGraph) -> list[Layer]:
    """Every layer, at any depth, in running order."""
    return [layer for node in graph.nodes() for layer in of(graph, node)]


def by_weight(layers: Iterable[Layer]) -> list[list[Layer]]:
    """Those that use the same weights in the same way, together. One rounding serves each group."""
    groups: dict[tuple[object, ...], list[Layer]] = {}
    for layer in layers:
        groups.setdefault((layer.weight_name, layer.kind, layer.node.operator, layer.side, layer.axes), []).append(
            layer
        )
    return list(groups.values())
