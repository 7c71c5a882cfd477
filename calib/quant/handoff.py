"""Have ONNX Runtime's quantizer write the Q/DQ nodes and the integer weights that a draft calls for."""

import re
from dataclasses import replace
from typing import Any

import numpy as np
from onnx import ModelProto, TensorProto, helper, numpy_helper
from onnxruntime.quantization import CalibrationMethod, QDQQuantizer, QuantType
from onnxruntime.quantization.calibrate import TensorData, TensorsData
from onnxruntime.quantization.quant_utils import add_infer_metadata

from calib.core.ranges import Range
from calib.exec.graph.nodes import Graph, Node
from calib.quant import layers, placing, rounding, tables
from calib.quant.drafting import Draft
from calib.quant.layers import Layer
from calib.quant.network import Array, Network, operation, peaks
from calib.quant.placing import Placement
from calib.quant.targets import Target

_TYPES = {"uint8": QuantType.QUInt8, "int8": QuantType.QInt8, "int16": QuantType.QInt16, "uint16": QuantType.QUInt16}
_STAND_IN = operation("Identity", [], "")

_Edge = tuple[Node, int, int]
"""A real operation, one of its inputs, and the input of a node in the request that takes that over."""


def write(draft: Draft) -> Network:
    """The quantized network.

    The quantizer would give every reader of a tensor its rounded values, and cannot see into subgraphs. So it is shown
    only what to quantize, and what it writes is joined to the readers that the draft names.
    """
    target = draft.subject.target
    network, chosen = layers.copied(draft.network, draft.layers)
    layers.own_weights(network, chosen)
    stored = tables.prepare(network, draft.tables)
    placement = placing.place(network, chosen, target, draft.ranges)
    ranges = {name: draft.ranges[placement.grids.get(name, name)] for name in placement.readers}
    _keep_pools_in_float(network, placement)
    request = _Request(network)
    for sharing in layers.by_weight(chosen):
        scales = rounding.settle(replace(draft, ranges=ranges), sharing)
        for layer in sharing:
            node = layer.node
            with_bias = node.operator != "MatMul" and layer.takes_bias and any(node.inputs[2:])
            count = 3 if with_bias and not target.fuses_outputs else 2
            request.add(node, node.inputs[:count], [(node, position, position) for position in range(count)])
        request.fix_scales(sharing[0].weight_name, sharing[0].scale_axis, scales)
    for name, readers in placement.readers.items():
        edges = [(node, at, 0) for node in readers for at, read in enumerate(node.inputs) if read == name]
        request.add(_STAND_IN, [name], edges)
    for node, position, axis in stored:
        name = node.inputs[position]
        request.add(_STAND_IN, [name], [(node, position, 0)])
        request.fix_scales(name, axis, rounding.steps(peaks(network.weights[name], axis), 127))
    for layer in chosen:
        if layer.node.operator == "MatMul" and layer.name in draft.subject.fusable and not target.fuses_outputs:
            _subtract_bias(layer)
    _join(network, request, request.quantize(target, ranges))
    tables.look_up_first(network)
    network.prune()
    return network


def _keep_pools_in_float(network: Network, placement: Placement) -> None:
    """ONNX Runtime would round ahead of a float MaxPool, and pool in integers with a kernel many times slower.

    A Clip that is too wide to change any number stands in its way.
    """
    for node in list(network.main.walk()):
        name = node.outputs[0]
        if node.operator == "MaxPool" and name in placement.readers and name not in placement.grids:
            widest = np.finfo(np.float32).max
            ends = [network.add_weight(f"{name}_end", np.array(end)) for end in (-widest, widest)]
            node.outputs[0] = network.fresh(f"{name}_pooled")
            network.insert(operation("Clip", [node.outputs[0], *ends], name))


def _subtract_bias(layer: Layer) -> None:
    """ONNX Runtime would merge a MatMul and its Add into a Gemm with a float bias, and then run that in float."""
    if found := layer.bias_adder():
        node, bias = found[0], found[0].inputs[found[1]]
        negated = layer.network.add_weight(f"{bias}_negated", -layer.network.weights[bias])
        node.operator, node.inputs = "Sub", [layer.node.outputs[0], negated]


class _Request:
    """A model of the layers and of a stand-in reader for each other tensor, under names that no suffix can confuse."""

    def __init__(self, network: Network) -> None:
        self.network = network
        self.proto = ModelProto(opset_import=[helper.make_opsetid("", network.opsets[""])])
        self.aliases: dict[str, str] = {}
        self.edges: dict[str, list[_Edge]] = {}
        self.overrides: dict[str, list[dict[str, Any]]] = {}

    def alias(self, name: str) -> str:
        if name not in self.aliases:
            alias = self.aliases[name] = f"<{len(self.aliases)}>"
            if name in self.network.weights:
                weight = self.network.weights[name]
                tensor = self.proto.graph.initializer.add(name=alias, data_type=TensorProto.FLOAT, dims=weight.shape)
                tensor.raw_data = weight.tobytes()
            else:
                self.proto.graph.input.append(helper.make_tensor_value_info(alias, TensorProto.FLOAT, None))
        return self.aliases[name]

    def add(self, like: Node, inputs: list[str], edges: list[_Edge]) -> None:
        name = f"node{len(self.edges)}"
        self.edges[name] = edges
        node = self.proto.graph.node.add(op_type=like.operator, name=name, attribute=like.proto.attribute)
        node.input[:], node.output[:] = [self.alias(each) for each in inputs], [name]

    def fix_scales(self, name: str, axis: int | None, scales: Array) -> None:
        common = {"quant_type": QuantType.QInt8, "zero_point": np.array(0, np.int8)}
        common |= {} if axis is None else {"axis": axis}
        self.overrides[self.aliases[name]] = [{**common, "scale": np.array(scale)} for scale in scales]

    def quantize(self, target: Target, ranges: dict[str, Range]) -> ModelProto:
        known = {
            self.aliases[name]: TensorData(lowest=np.float32(low), highest=np.float32(high))
            for name, (low, high) in ranges.items()
        }
        operators = sorted({node.op_type for node in self.proto.graph.node})
        add_infer_metadata(self.proto)
        quantizer = QDQQuantizer(
            self.proto,
            per_channel=True,
            reduce_range=False,
            weight_qType=QuantType.QInt8,
            activation_qType=_TYPES[target.activations],
            tensors_range=TensorsData(CalibrationMethod.MinMax, known),
            nodes_to_quantize=[],
            nodes_to_exclude=[],
            op_types_to_quantize=operators,
            extra_options={
                "ActivationSymmetric": target.symmetric,
                "OpTypesToExcludeOutputQuantization": operators,
                "QDQDisableWeightAdjustForInt32Bias": True,
                "TensorQuantOverrides": self.overrides,
            },
        )
        result: ModelProto = quantizer.quantize_model()
        return result


def _join(network: Network, request: _Request, result: ModelProto) -> None:
    """Put what the quantizer wrote into the network. Each graph gets its own Q/DQ nodes, or they would not fuse."""
    originals = {alias: name for name, alias in request.aliases.items()}

    def fresh(alias: str) -> str:
        return network.fresh(re.sub(r"<\d+>", lambda found: originals[found[0]], alias))

    weights = {tensor.name: fresh(tensor.name) for tensor in result.graph.initializer}
    network.weights |= {weights[tensor.name]: numpy_helper.to_array(tensor) for tensor in result.graph.initializer}
    written = {proto.output[0]: proto for proto in result.graph.node if proto.name not in request.edges}
    wanted: dict[Node, dict[int, str]] = {}
    for proto in result.graph.node:
        for reader, position, source in request.edges.get(proto.name, ()):
            wanted.setdefault(reader, {})[position] = proto.input[source]

    def obtain(alias: str, graph: Graph, made: dict[str, str]) -> str:
        if alias not in written:
            return weights.get(alias) or originals[alias]
        if alias not in made:
            proto = written[alias]
            inputs = [obtain(each, graph, made) for each in proto.input]
            attributes = {each.name: helper.get_attribute_value(each) for each in proto.attribute}
            made[alias] = fresh(alias)
            graph.nodes.append(operation(proto.op_type, inputs, made[alias], **attributes))
        return made[alias]

    for graph in list(network.graphs()):
        made: dict[str, str] = {}
        nodes, graph.nodes = graph.nodes, []
        for node in nodes:
            for position, alias in wanted.get(node, {}).items():
                node.inputs[position] = obtain(alias, graph, made)
            graph.nodes.append(node)
