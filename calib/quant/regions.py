"""Find the tensors whose channels must be scaled together, and scale them without changing what the model computes.

A scale passes through Relu, pooling and sums. It is absorbed by the weights before and after. Where nothing can absorb
it there is a *seam*, at which a Mul is added.
"""

from collections.abc import Container
from dataclasses import dataclass, field

import numpy as np

from calib.core.histogram import Floats
from calib.exec.graph.nodes import Node
from calib.quant import fusing, layers
from calib.quant.folding import Shapes
from calib.quant.layers import Layer
from calib.quant.network import OUTSIDE, Network, along, operation

_ANY_AXIS = {"Relu", "LeakyRelu"}
_SPATIAL = {"MaxPool", "AveragePool", "GlobalAveragePool", "GlobalMaxPool"}
_NORMALIZING = {"LayerNormalization", "RMSNormalization"}


@dataclass(eq=False)
class Region:
    """Tensors that share `count` channels along `axis`, which is counted from the end."""

    axis: int
    count: int
    tensors: list[str] = field(default_factory=list)
    passing: list[Node] = field(default_factory=list)
    """The operations that the scale passes through."""
    sources: list[Node] = field(default_factory=list)
    """Those that divide by it in their own weights."""
    sinks: list[Layer] = field(default_factory=list)
    """The layers that multiply it back."""
    entries: list[str] = field(default_factory=list)
    """The seams at which a Mul divides by it."""
    exits: list[str] = field(default_factory=list)
    """The seams at which a Mul restores the values."""


class Survey:
    """A network's connections, as they are now. No layer that reads a tensor of `untouched` joins a region."""

    def __init__(self, network: Network, shapes: Shapes, untouched: Container[str]) -> None:
        self.network, self.shapes, self.untouched = network, shapes, untouched
        self.readers, self.producers = network.readers(), network.producers()
        self.layers = {layer.node: layer for layer in layers.find(network)}

    def region(self, name: str, axis: int, count: int, closed: bool) -> Region:
        """The region of a tensor: as far as the scale can pass if `closed`, and else from a seam to its layers."""
        region = Region(axis, count, [name])
        for tensor in region.tensors:
            joined: list[str] = []
            producer = self.producers.get(tensor) if closed else None
            if producer and (sources := self._passed(producer, region)):
                region.passing.append(producer)
                joined += sources
            elif producer and self._absorbs(producer, region):
                region.sources.append(producer)
            else:
                region.entries.append(tensor)
            for reader in self.readers[tensor]:
                if sharing := self._sinks(reader, tensor, region):
                    region.sinks += [layer for layer in sharing if layer not in region.sinks]
                    joined += [layer.input for layer in sharing]
                elif closed and tensor in self._passed(reader, region):
                    joined.append(reader.outputs[0])
            region.tensors += [each for each in dict.fromkeys(joined) if each not in region.tensors]
        inside = {*region.passing, *(layer.node for layer in region.sinks)}
        left = [tensor for tensor in region.tensors if not inside.issuperset(self.readers[tensor])]
        region.exits = [tensor for tensor in left if tensor not in region.entries]
        order = {node: position for position, node in enumerate(self.network.main.walk())}
        region.passing.sort(key=order.__getitem__)
        return region

    def _sinks(self, node: Node, tensor: str, region: Region) -> list[Layer]:
        layer = self.layers.get(node)
        if not layer or layer.input != tensor:
            return []
        sharing = [self.layers.get(reader) for reader in self.readers[layer.weight_name]]
        layout = (node.operator, region.axis, region.count, layer.scale_axis)
        alike = [
            other
            for other in sharing
            if other
            and (other.node.operator, other.channel_axis, other.channels, other.scale_axis) == layout
            and other.input not in self.untouched
        ]
        return alike if len(alike) == len(sharing) else []

    def _absorbs(self, node: Node, region: Region) -> bool:
        if layer := self.layers.get(node):
            alone = len(self.readers[layer.weight_name]) == 1
            return alone and layer.takes_bias and layer.channel_axis == region.axis
        if node.operator in _NORMALIZING or node.operator == "Mul":
            constants = [name for name in node.inputs if name in self.network.weights]
            whole = all(self._is_vector(name, region) for name in constants)
            return whole and len(constants) == len(node.reads) - 1 and not any(node.outputs[1:])
        return False

    def _is_vector(self, name: str, region: Region) -> bool:
        """A scalar does not count: it is often part of an activation function that the runtime must recognize."""
        weight = self.network.weights.get(name, np.zeros(0))
        return weight.size > 1 and fusing.channel_vector(weight, region.count, region.axis) is not None

    def _has_channels(self, name: str, region: Region) -> bool:
        layer = self.layers.get(self.producers.get(name, OUTSIDE))
        if layer and layer.takes_bias and layer.channel_axis == region.axis:
            return bool(layer.weight.shape[layer.scale_axis or 0] == region.count)
        shape = self.shapes.get(name, ())
        return len(shape) >= -region.axis and shape[region.axis] == region.count

    def _passed(self, node: Node, region: Region) -> list[str]:
        """The inputs whose scale an operation hands on to its output."""
        if node is OUTSIDE or any(node.outputs[1:]):
            return []
        first = node.inputs[:1]
        if node.operator in _ANY_AXIS or (node.operator in _SPATIAL and self._is_image(first[0], region)):
            return first
        if node.operator in ("Add", "Sub"):
            computed = [name for name in node.inputs if not self._is_vector(name, region)]
            fits = all(name not in self.network.weights and self._has_channels(name, region) for name in computed)
            return computed if fits else []
        if node.operator == "ReduceMean" and node.attribute("keepdims", 1):
            axes = self.network.weights.get(node.inputs[1]) if node.inputs[1:] else node.attribute("axes")
            spatial = axes is not None and len(axes) and all(each > 1 or region.axis < each < 0 for each in axes)
            return first if spatial and self._is_image(first[0], region) else []
        if node.operator == "Reshape" and region.axis == -1:
            ends = (first[0], node.outputs[0])
            return first if all(self._has_channels(n, region) or n in region.tensors for n in ends) else []
        return []

    def _is_image(self, name: str, region: Region) -> bool:
        return len(self.shapes.get(name, ())) == 1 - region.axis > 2


def rescale(survey: Survey, region: Region, scale: Floats) -> dict[str, str]:
    """Divide the region's channels by `scale`. Give the tensors' new names: an old name keeps its old values."""
    network = survey.network
    names = {name: network.fresh(f"{name}_smoothed") for name in region.tensors}
    for node in (*region.sources, *region.passing):
        if layer := survey.layers.get(node):
            layer.scale_outputs(1 / scale)
        elif node in region.sources or node.operator in ("Add", "Sub"):
            node.inputs = [_divided(network, name, scale, region.axis) for name in node.inputs]
        if node in region.passing:
            node.inputs = [names.get(name, name) for name in node.inputs]
        node.outputs[0] = names[node.outputs[0]]
    for first, *_ in layers.by_weight(region.sinks):
        first.store(first.kernel * scale.reshape(len(first.kernel), 1, -1, 1).astype(first.weight.dtype))
    for layer in region.sinks:
        layer.node.inputs[1 - layer.side] = names[layer.input]
    seams = [(name, names[name], 1 / scale) for name in region.entries]
    for source, result, factor in (*seams, *((names[name], name, scale) for name in region.exits)):
        constant = network.add_weight(f"{result}_factor", along(factor, region.axis, -region.axis))
        network.insert(operation("Mul", [source, constant], result))
    return names


def shifter(survey: Survey, region: Region) -> Node | None:
    """The operation whose bias can shift the one tensor that the region's layers read, and nothing else."""
    name = region.sinks[0].input
    if not {layer.node for layer in region.sinks if layer.input == name}.issuperset(survey.readers[name]):
        return None
    node = survey.producers.get(name)
    if node and node in region.passing and node.operator == "Reshape" and len(survey.readers[node.inputs[0]]) == 1:
        node = survey.producers.get(node.inputs[0])
    if not node or node not in (*region.sources, *region.passing):
        return None
    constants = sum(name in survey.network.weights for name in node.inputs)
    biased = (node.operator, constants) in (("Add", 1), ("LayerNormalization", 2))
    return node if biased or node.operator in ("Conv", "ConvTranspose", "Gemm") else None


def shift(survey: Survey, region: Region, home: Node | None, offset: Floats) -> str:
    """After `rescale`, subtract from what the layers read: in the bias of `home`, or by an Add. Give its name."""
    network, name = survey.network, region.sinks[0].input
    vector = along(-offset, region.axis, -region.axis)
    if home is None:
        source, name = name, network.fresh(f"{name}_centred")
        network.insert(operation("Add", [source, network.add_weight(f"{name}_offset", vector)], name))
    elif home in survey.layers:
        survey.layers[home].add_bias(-offset)
    else:
        last = max(at for at, read in enumerate(home.inputs) if read in network.weights)
        home.inputs[last] = network.add_weight(home.inputs[last], network.weights[home.inputs[last]] + vector)
    for layer in region.sinks:
        layer.node.inputs[1 - layer.side] = name
        layer.add_bias(layer.response(layer.kernel, offset))
    return name


def _divided(network: Network, name: str, scale: Floats, axis: int) -> str:
    if name not in network.weights:
        return name
    return network.add_weight(name, network.weights[name] / along(scale, axis, -axis))
