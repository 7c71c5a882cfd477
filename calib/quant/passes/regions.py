"""For smoothing: find the tensors whose channels must be scaled together, and scale them without changing the model.

A scale passes through Relu, pooling, sums and gates. It is absorbed by the weights before and after. Where nothing can
absorb it there is a *seam*, at which a Mul is added.
"""

from dataclasses import dataclass, field

import numpy as np

from calib.core.histogram import Floats
from calib.exec.graph import operators
from calib.exec.graph.nodes import Node
from calib.quant.graph import layers
from calib.quant.graph.constant import along, channel_vector
from calib.quant.graph.layers import Layer
from calib.quant.graph.model import OUTSIDE, operation
from calib.quant.plan import QuantPlan

_HOMOGENEOUS = {"Relu", "LeakyRelu"}
"""f(s * x) = s * f(x) for any positive s."""
_SCALING = {"Mul", *operators.LAYER_NORMS, *operators.RMS_NORMS}
"""These end by multiplying with a constant, which can take up a scale."""


@dataclass(eq=False)
class Region:
    """Tensors that share `count` channels along `axis`, which is counted from the end."""

    axis: int
    count: int
    tensors: list[str] = field(default_factory=list)
    passing: dict[Node, list[str]] = field(default_factory=dict)
    """The operations that the scale passes through, and the inputs that it comes by."""
    sources: list[Node] = field(default_factory=list)
    """Those that divide by it in their own constants."""
    sinks: list[Layer] = field(default_factory=list)
    """The layers that multiply it back."""
    entries: list[str] = field(default_factory=list)
    """The seams at which a Mul divides by it."""
    exits: list[str] = field(default_factory=list)
    """The seams at which a Mul restores the values."""


class Regions:
    """Finds and rescales the regions of a plan's graph."""

    def __init__(self, plan: QuantPlan) -> None:
        self.plan, self.graph = plan, plan.graph
        self.layers = {layer.node: layer for layer in plan.layers if layer.regular}

    def find(self, name: str, axis: int, count: int, whole: bool) -> Region:
        """A tensor's region: as far as the scale can pass if `whole`, and else from a seam to the tensor's layers."""
        region, seen, inside = Region(axis, count, [name]), {name}, set[Node]()
        for tensor in region.tensors:
            joined: list[str] = []
            producer = self.graph.producer(tensor) if whole else None
            if producer and (sources := self._passed(producer, region)):
                region.passing[producer] = sources
                joined += sources
            elif producer and producer.outputs[0] == tensor and self._absorbs(producer, region):
                region.sources.append(producer)
            else:
                region.entries.append(tensor)
            for reader in self.graph.readers(tensor):
                if reader in inside:
                    continue
                if sharing := self._sinks(reader, tensor, region):
                    region.sinks += sharing
                    inside.update(layer.node for layer in sharing)
                    joined += [layer.input for layer in sharing]
                elif whole and tensor in self._passed(reader, region):
                    joined.append(reader.outputs[0])
            region.tensors += [each for each in dict.fromkeys(joined) if each not in seen]
            seen.update(joined)
        left = [
            tensor
            for tensor in region.tensors
            if not all(node in inside or tensor in region.passing.get(node, ()) for node in self.graph.readers(tensor))
        ]
        region.exits = [tensor for tensor in left if tensor not in region.entries]
        return region

    def rescale(self, region: Region, scale: Floats) -> dict[str, str]:
        """Divide the region's channels by `scale`. Give the tensors' new names: an old name keeps its old values."""
        graph = self.graph
        names = {name: graph.fresh(f"{name}_smoothed") for name in region.tensors}
        homes = {name: graph.home(name) for name in region.tensors}
        for node in region.sources:
            if node in self.layers:
                self.layers[node].scale_outputs(1 / scale)
            else:
                self._divide_constants(node, scale, region.axis)
        for node, passed in region.passing.items():
            if node.operator in ("Add", "Sub"):
                self._divide_constants(node, scale, region.axis)
            graph.set_inputs(node, [names[name] if name in passed else name for name in node.inputs])
        for node in (*region.sources, *region.passing):
            graph.set_output(node, names[node.outputs[0]])
        for first, *others in layers.by_weight(region.sinks):
            name, scaled = first.weight_name, first.weight.scaled(first.over_inputs(scale))
            if OUTSIDE in graph.readers(name):
                graph.reroute(name, graph.add_constant(name, scaled), [layer.node for layer in (first, *others)])
            else:
                graph.constants[name] = scaled
        for layer in region.sinks:
            graph.reroute(layer.input, names[layer.input], [layer.node])
        dtype = region.sinks[0].weight.dtype if region.sinks else np.float32
        seams = [(name, names[name], name, 1 / scale) for name in region.entries]
        for source, result, old, factor in (*seams, *((names[name], name, name, scale) for name in region.exits)):
            constant = graph.add_constant(f"{result}_factor", along(factor, region.axis, -region.axis).astype(dtype))
            graph.add(operation("Mul", [source, constant], result, graph.fresh(f"{result}_Mul")), homes[old])
        for old, new in names.items():
            self._derive(old, new, region, 0.0, scale)
        return names

    def shifter(self, region: Region) -> Node | None:
        """The operation whose bias can shift the one tensor that the region's layers read, and nothing else."""
        graph, name = self.graph, region.sinks[0].input
        if not {layer.node for layer in region.sinks}.issuperset(graph.readers(name)):
            return None
        node = graph.producer(name)
        if node and node in region.passing and node.operator == "Reshape" and graph.only_reader(node.inputs[0]):
            node = graph.producer(node.inputs[0])
        if not node or node not in (*region.sources, *region.passing):
            return None
        constants = sum(name in graph.constants for name in node.inputs)
        biased = (node.operator, constants) in (("Add", 1), ("LayerNormalization", 2))
        return node if biased or node.operator in operators.BIAS_INPUT else None

    def shift(self, region: Region, home: Node | None, offset: Floats) -> None:
        """After `rescale`, subtract from what the layers read: in the bias of `home`, or else by an Add."""
        graph, name = self.graph, region.sinks[0].input
        vector = along(-offset, region.axis, -region.axis)
        if home is None:
            constant = graph.add_constant(f"{name}_offset", vector)
            centred = graph.compute("Add", [name, constant], f"{name}_centred", graph.home(name))
            graph.reroute(name, centred, [layer.node for layer in region.sinks])
            self._derive(name, centred, region, offset, 1.0)
        else:
            if home in self.layers:
                self.layers[home].add_bias(-offset)
            else:
                last = max(at for at, read in enumerate(home.inputs) if read in graph.constants)
                moved = graph.constants[home.inputs[last]].load() + vector
                graph.set_input(home, last, graph.add_constant(home.inputs[last], moved))
            for each in dict.fromkeys((home.outputs[0], name)):
                self._derive(each, each, region, offset, 1.0)
        for layer in region.sinks:
            result, response, adder = layer.output, layer.response(layer.weight.load(), offset), layer.bias_adder()
            layer.add_bias(response)
            if adder:  # The product alone now has other values, and so needs another name.
                graph.set_output(layer.node, graph.fresh(f"{result}_centred"))
                graph.reroute(result, layer.output, [adder[0]])
            if layer.output != result:
                self._derive(result, layer.output, Region(-1, layer.outputs), response, 1.0)

    def _derive(self, old: str, new: str, region: Region, shift: Floats | float, scale: Floats | float) -> None:
        """Note that `new` is `(old - shift) / scale`."""
        plan = self.plan
        if old in plan.shapes:
            plan.shapes[new] = plan.shapes[old]
        if old in plan.profiles:
            plan.profiles[new] = plan.profiles[old].by_channel(region.axis, region.count).mapped(shift, scale)

    def _divide_constants(self, node: Node, scale: Floats, axis: int) -> None:
        for position, name in self._applied_last(node):
            values = self.graph.constants[name].load()
            divided = (values / along(scale, axis, -axis)).astype(values.dtype)
            self.graph.set_input(node, position, self.graph.add_constant(name, divided))

    def _applied_last(self, node: Node) -> list[tuple[int, str]]:
        """An operation's constants, by position, but for the bias that a Skip normalization adds beforehand."""
        positions = range(len(node.inputs))
        if node.operator in operators.SKIP_NORMS:
            positions = positions[2 : 4 if node.operator in operators.LAYER_NORMS else 3]
        return [(at, node.inputs[at]) for at in positions if node.inputs[at] in self.graph.constants]

    def _sinks(self, node: Node, tensor: str, region: Region) -> list[Layer]:
        """The layer at `node`, with those that share its weights, if they can all multiply the scale back."""
        layer = self.layers.get(node)
        if not layer or layer.input != tensor or (layer.input_axis, layer.inputs) != (region.axis, region.count):
            return []
        readers = [reader for reader in self.graph.readers(layer.weight_name) if reader is not OUTSIDE]
        sharing = [self.layers[reader] for reader in readers if reader in self.layers]
        alike = len(sharing) == len(readers) and len(layers.by_weight(sharing)) == 1
        scalable = layer.weight.dtype == np.float32 or self.plan.layers[layer].block_bits
        return sharing if alike and scalable and tensor not in node.inputs[2:] else []

    def _absorbs(self, node: Node, region: Region) -> bool:
        if layer := self.layers.get(node):
            alone = len(self.graph.readers(layer.weight_name)) == 1
            return alone and layer.takes_bias and (layer.output_axis, layer.outputs) == (region.axis, region.count)
        skips = node.operator in operators.SKIP_NORMS
        if node.operator not in _SCALING or len(self.graph.computed(node)) != 1 + skips:
            return False
        if any(node.outputs[1 : 3 if skips else None]):
            return False
        constants = [name for _, name in self._applied_last(node)]
        return bool(constants) and all(self._is_vector(name, region) for name in constants)

    def _is_vector(self, name: str, region: Region) -> bool:
        """A scalar does not count: it is often part of an activation function that the runtime must recognize."""
        constant = self.graph.constants.get(name)
        return bool(constant and constant.size > 1) and channel_vector(constant, region.count, region.axis) is not None

    def _has_channels(self, name: str, region: Region) -> bool:
        profile = self.plan.profiles.get(name)
        return bool(profile and profile.observed.along(region.axis, region.count))

    def _gated(self, node: Node) -> list[str]:
        """The factors of a product that come from a layer, and that the other factor gates.

        In x * sigmoid(x) there is none: the gate would need x as it was.
        """

        def is_linear(name: str) -> bool:
            source = self.graph.producer(name)
            if (
                source
                and source.operator in (*_HOMOGENEOUS, "Add")
                and len(computed := self.graph.computed(source)) == 1
            ):
                return is_linear(computed[0])
            return source in self.layers

        def is_function_of(name: str, other: str) -> bool:
            while name != other and (source := self.graph.producer(name)) and source.operator in operators.ELEMENTWISE:
                name = next(iter(self.graph.computed(source)), "")
            return name == other

        if len(self.graph.computed(node)) != 2:
            return []
        pairs = zip(node.inputs, node.inputs[::-1], strict=True)
        return [name for name, gate in pairs if is_linear(name) and not is_function_of(gate, name)]

    def _passed(self, node: Node, region: Region) -> list[str]:
        """The inputs whose scale an operation hands on to its output."""
        if node is OUTSIDE or any(node.outputs[1:]) or not self._has_channels(node.outputs[0], region):
            return []
        first = node.inputs[:1]
        if node.operator in ("Add", "Sub"):
            computed = [name for name in node.inputs if not self._is_vector(name, region)]
            return computed if all(self._has_channels(name, region) for name in computed) else []
        if node.operator == "Mul":
            return [name for name in self._gated(node) if self._has_channels(name, region)][:1]
        if not first or not self._has_channels(first[0], region):
            return []
        image = self.plan.profiles[first[0]].observed.rank == 1 - region.axis > 2
        if node.operator in _HOMOGENEOUS or (image and node.operator in operators.POOLS):
            return first
        if node.operator == "ReduceMean" and image and node.attribute("keepdims", 1):
            axes = self.graph.value(node.inputs[1]) if node.inputs[1:] else node.attribute("axes")
            spatial = axes is not None and len(axes) and all(each > 1 or region.axis < each < 0 for each in axes)
            return first if spatial else []
        return first if node.operator == "Reshape" and region.axis == -1 else []
