"""The operations that multiply a tensor by weights, seen in one layout whatever the operator."""

from dataclasses import dataclass, replace

import numpy as np

from calib.exec.graph.nodes import Node
from calib.quant import fusing
from calib.quant.network import Array, Network, along, operation

WEIGHTED = ("Conv", "ConvTranspose", "MatMul", "Gemm")


@dataclass(frozen=True, eq=False)
class Layer:
    """A Conv, ConvTranspose, MatMul or Gemm that has one constant operand."""

    network: Network
    node: Node
    side: int
    """The position of the weights among the inputs."""
    name: str
    """Of its output when it was found. It stays the same through rewriting."""

    @property
    def input(self) -> str:
        """The tensor that the weights meet."""
        return self.node.inputs[1 - self.side]

    @property
    def weight_name(self) -> str:
        """Several layers may share it."""
        return self.node.inputs[self.side]

    @property
    def weight(self) -> Array:
        """In the operator's own layout."""
        return self.network.weights[self.weight_name]

    @property
    def convolves(self) -> bool:
        """Whether it is a Conv or a ConvTranspose."""
        return self.node.operator.startswith("Conv")

    @property
    def scale_axis(self) -> int | None:
        """The weights' axis of output channels; None where runtimes take only one scale for all."""
        if self.side == 0 or (self.node.operator == "MatMul" and self.weight.ndim != 2):
            return None
        return 1 if self.node.operator == "MatMul" else fusing.output_axis(self.node)

    @property
    def channel_axis(self) -> int | None:
        """The input's axis of channels, counted from the end; None if the layer cannot be smoothed."""
        if self.scale_axis is None or self.node.attribute("transA"):
            return None
        return 1 - self.weight.ndim if self.convolves else -1

    @property
    def channels(self) -> int:
        """How many the input has."""
        groups, _, inputs, _ = self.kernel.shape
        return int(groups * inputs)

    @property
    def takes_bias(self) -> bool:
        """Whether `add_bias` applies."""
        plain = self.node.operator == "MatMul" or fusing.has_plain_bias(self.network, self.node)
        return plain and self.channel_axis is not None

    @property
    def has_free_bias(self) -> bool:
        """Whether `add_bias` applies, and needs no new operation."""
        return self.takes_bias and (self.node.operator != "MatMul" or self.bias_adder() is not None)

    @property
    def kernel(self) -> Array:
        """The weights as (groups, outputs of a group, inputs of a group, taps). Each output has its own scale."""
        if self.scale_axis is None:
            return self.weight.reshape(1, 1, 1, -1)
        weight = self.weight.swapaxes(0, self.scale_axis)
        groups = self.node.attribute("group", 1) if self.node.operator == "Conv" else 1
        return weight.reshape(groups, len(weight) // groups, weight.shape[1], -1)

    def store(self, kernel: Array) -> None:
        """Replace the weights, for every layer that shares them."""
        axis = self.scale_axis or 0
        weight = kernel.reshape(self.weight.swapaxes(0, axis).shape).swapaxes(0, axis) if axis else kernel
        self.network.weights[self.weight_name] = np.ascontiguousarray(weight, np.float32).reshape(self.weight.shape)

    def scale_outputs(self, factors: Array) -> None:
        """Multiply each output channel. The layer must take a bias, and share its weights with no other."""
        self.network.weights[self.weight_name] = self.weight * along(factors, self.scale_axis or 0, self.weight.ndim)
        for bias in filter(None, self.node.inputs[2:]):
            self.node.inputs[2] = self.network.add_weight(bias, self.network.weights[bias] * along(factors, 0, 1))

    @property
    def pads(self) -> bool:
        """Whether zeros from beyond the input meet its weights, so that a shift of the input cannot be undone."""
        same = self.node.attribute("auto_pad", b"").startswith(b"SAME") and self.kernel.shape[3] > 1
        return self.node.operator == "ConvTranspose" or same or any(self.node.attribute("pads", ()))

    def response(self, kernel: Array, values: Array) -> Array:
        """What a kernel adds to each output channel, on average, for one value at each input channel or each tap."""
        groups, _, inputs, taps = kernel.shape
        values = np.broadcast_to(values.reshape(groups, inputs, -1), (groups, inputs, taps))
        sums = np.einsum("goit,git->go", kernel, values, dtype=np.float64).reshape(-1)
        spread = np.prod(self.node.attribute("strides", 1)) if self.node.operator == "ConvTranspose" else 1
        return np.asarray(sums / spread)

    def bias_adder(self) -> tuple[Node, int] | None:
        """The Add that gives a MatMul its bias, and the position of the bias among its inputs."""
        readers = self.network.readers()[self.node.outputs[0]]
        if len(readers) != 1 or readers[0].operator != "Add":
            return None
        position = 1 - readers[0].inputs.index(self.node.outputs[0])
        bias = self.network.weights.get(readers[0].inputs[position])
        return None if fusing.channel_vector(bias, self.weight.shape[-1], -1) is None else (readers[0], position)

    def add_bias(self, shift: Array) -> None:
        """Add a value to each output channel."""
        network, node, shift = self.network, self.node, shift.reshape(-1).astype(np.float32)
        if node.operator != "MatMul":
            fusing.rescale(network, node, np.ones(len(shift)), shift)
        elif found := self.bias_adder():
            inputs, position = found[0].inputs, found[1]
            inputs[position] = network.add_weight(inputs[position], network.weights[inputs[position]] + shift)
            node.outputs[0] = inputs[1 - position] = network.fresh(f"{node.outputs[0]}_product")
        else:
            result, product = node.outputs[0], network.fresh(f"{node.outputs[0]}_product")
            node.outputs = [product]
            network.insert(operation("Add", [product, network.add_weight(f"{result}_bias", shift)], result))


def find(network: Network) -> list[Layer]:
    """Every layer, at any depth, in running order."""
    found = []
    for node in network.main.walk():
        constant = [name in network.weights for name in node.inputs[:2]]
        if node.operator in WEIGHTED and sum(constant) == 1:
            layer = Layer(network, node, constant.index(True), node.outputs[0])
            if layer.weight.dtype.kind not in "iu" and layer.weight.size:
                found.append(layer)
    return found


def copied(network: Network, layers: list[Layer]) -> tuple[Network, list[Layer]]:
    """A copy of a network, and the same layers in it."""
    copy = network.copy()
    twins = dict(zip(network.main.walk(), copy.main.walk(), strict=True))
    return copy, [replace(layer, network=copy, node=twins[layer.node]) for layer in layers]


def by_weight(layers: list[Layer]) -> list[list[Layer]]:
    """Those that share their weights, together."""
    groups: dict[str, list[Layer]] = {}
    for layer in layers:
        groups.setdefault(layer.weight_name, []).append(layer)
    return list(groups.values())


def by_input(layers: list[Layer]) -> dict[str, list[Layer]]:
    """Those that read one tensor, under its name."""
    groups: dict[str, list[Layer]] = {}
    for layer in layers:
        groups.setdefault(layer.input, []).append(layer)
    return groups


def own_weights(network: Network, layers: list[Layer]) -> None:
    """Leave weights shared only between those of `layers` that use them in the same way."""
    readers = network.readers()
    for group in by_weight(layers):
        name = group[0].weight_name
        uses: dict[object, str] = {}
        alone = len(readers[name]) == len(group)
        for layer in group:
            use = (layer.side, layer.scale_axis, layer.channel_axis, layer.kernel.shape, layer.node.operator)
            if use not in uses:
                uses[use] = name if alone and not uses else network.add_weight(name, layer.weight)
            layer.node.inputs[layer.side] = uses[use]
