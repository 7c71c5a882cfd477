"""Write some of a model's nodes as a model of their own."""

from collections.abc import Iterable, Mapping

from onnx import ModelProto, TypeProto, helper

from calib.exec.graph.load import SMALL_BYTES, byte_size
from calib.exec.graph.nodes import Index, Node


def write(index: Index, nodes: Iterable[Node], inputs: Mapping[str, TypeProto], hollow: bool = False) -> ModelProto:
    """A model with no outputs yet, holding each weight that `nodes` read and `inputs` lacks.

    In a `hollow` one, which serves for inference, large weights are inputs.
    """
    proto = ModelProto(ir_version=max(index.model.proto.ir_version, 4))
    proto.opset_import.extend(helper.make_opsetid(domain, version) for domain, version in index.opsets.items())
    graph = proto.graph
    graph.name = "calib"
    for value, type_ in inputs.items():
        graph.input.add(name=value, type=type_)
    reads: dict[str, None] = {}
    for node in nodes:
        source = node.proto
        domain = source.domain if "." in node.operator else ""
        graph.node.add(
            op_type=source.op_type,
            domain=domain,
            # It shows in ONNX Runtime's errors. The file's node names may repeat once functions are inlined.
            name=next(filter(None, node.outputs), ""),
            input=node.inputs,
            output=node.outputs,
            attribute=source.attribute,
        )
        reads.update(dict.fromkeys(node.reads))
    for value in reads:
        if value in index.weights and value not in inputs:
            weight = index.weights[value]
            if hollow and byte_size(weight) > SMALL_BYTES:
                graph.input.append(helper.make_tensor_value_info(value, weight.data_type, weight.dims))
            else:
                add_weight(index, proto, value)
    return proto


def add_weight(index: Index, proto: ModelProto, value: str) -> None:
    """Give `proto` one of the model's weights."""
    copy = proto.graph.initializer.add()
    copy.CopyFrom(index.weights[value])
    copy.name = value
