"""Turn a graph back into ONNX's own form: to infer its shapes, to run it, or to save it."""

from collections.abc import Iterable
from contextlib import suppress

from onnx import (
    GraphProto,
    ModelProto,
    TensorProto,
    TypeProto,
    ValueInfoProto,
    helper,
    numpy_helper,
    shape_inference,
)

from calib.exec.graph import elements
from calib.exec.graph.load import SMALL_BYTES
from calib.exec.graph.nodes import Graph
from calib.exec.run.runtime import Runtime
from calib.exec.run.whole import WholeModel
from calib.quant.graph.constant import Constant
from calib.quant.graph.model import ModelGraph

Shapes = dict[str, tuple[int | str | None, ...]]


def skeleton(graph: ModelGraph) -> tuple[ModelProto, dict[str, Constant]]:
    """The model with placeholders for its large constants, and those constants."""
    source = graph.model.proto
    opsets = [helper.make_opsetid(domain, version) for domain, version in graph.opsets.items()]
    # Before version 4 of the format, every initializer had to be an input too.
    version = max(graph.ir_version, helper.find_min_ir_version_for(opsets, ignore_unknown=True), 4)
    proto = ModelProto(ir_version=version, opset_import=opsets, metadata_props=source.metadata_props)
    proto.domain, proto.model_version, proto.doc_string = source.domain, source.model_version, source.doc_string
    graph.nodes()
    _write(proto.graph, graph.main, graph, source.graph.name or "main")
    proto.graph.doc_string = source.graph.doc_string
    proto.graph.metadata_props.extend(source.graph.metadata_props)
    described = {info.name: info for info in (*source.graph.input, *source.graph.output)}
    for info in (*proto.graph.input, *proto.graph.output):
        if info.name in described:
            info.doc_string = described[info.name].doc_string
            info.metadata_props.extend(described[info.name].metadata_props)
    large = {name: c for name, c in graph.constants.items() if c.nbytes > SMALL_BYTES and c.dtype.kind in "fiu"}
    for name, constant in graph.constants.items():
        if name in large:
            code = helper.np_dtype_to_tensor_dtype(constant.dtype)
            tensor = proto.graph.initializer.add(name=name, data_type=code, dims=constant.shape)
            tensor.data_location = TensorProto.EXTERNAL
            tensor.external_data.add(key="location", value="memory")
        else:
            proto.graph.initializer.append(numpy_helper.from_array(constant.load(), name))
    proto.graph.initializer.extend(numpy_helper.from_array(c.load(), name) for name, c in graph.defaults.items())
    return proto, large


def open_model(graph: ModelGraph, runtime: Runtime, optimize: bool = True) -> WholeModel:
    """Load a graph, of any size, into ONNX Runtime without writing a file."""
    proto, large = skeleton(graph)
    arrays = {name: constant.load() for name, constant in large.items()}
    return WholeModel(proto, runtime, arrays=arrays, name=f"{graph.model.path} as rewritten", optimize=optimize)


def shapes(graph: ModelGraph) -> Shapes:
    """The shape of each tensor whose rank is certain."""
    found: Shapes = {}

    def forget_outputs(proto: GraphProto) -> None:
        for info in proto.output:
            info.ClearField("type")
        for body in _bodies(proto):
            forget_outputs(body)

    def collect(proto: GraphProto) -> None:
        for info in (*proto.input, *proto.value_info, *proto.output):
            if info.type.HasField("tensor_type") and (shape := elements.shape(info.type)) is not None:
                found[info.name] = shape
        # In a loop's body, a shape may change from one iteration to the next.
        for body in _bodies(proto, "If"):
            collect(body)

    model = skeleton(graph)[0]
    forget_outputs(model.graph)  # What a file says of them may be stale.
    with suppress(shape_inference.InferenceError):
        collect(shape_inference.infer_shapes(model, data_prop=True).graph)
    return found


def element_types(graph: ModelGraph) -> dict[str, int]:
    """ONNX's code for the type of each tensor of the main graph, where that can be inferred."""
    main = skeleton(graph)[0]
    with suppress(shape_inference.InferenceError):
        main = shape_inference.infer_shapes(main)
    infos = (*main.graph.input, *main.graph.value_info, *main.graph.output)
    return {info.name: code for info in infos if (code := info.type.tensor_type.elem_type)}


def _bodies(proto: GraphProto, operator: str | None = None) -> list[GraphProto]:
    nodes = (node for node in proto.node if operator in (None, node.op_type))
    return [attribute.g for node in nodes for attribute in node.attribute if attribute.HasField("g")]


def _write(proto: GraphProto, graph: Graph, whole: ModelGraph, name: str) -> None:
    proto.name = name
    proto.input.extend(_infos(graph.inputs, graph.input_types))
    titles: set[str] = set()
    for node in graph.nodes:
        # Node names repeat once functions are inlined, and ONNX Runtime refuses that.
        title = node.proto.name if node.proto.name not in titles else ""
        titles.add(title)
        domain, _, op_type = node.operator.rpartition(".")
        written = proto.node.add(op_type=op_type, domain=domain, name=title, input=node.inputs, output=node.outputs)
        written.attribute.extend(each for each in node.proto.attribute if each.name not in node.bodies)
        for role, body in node.bodies.items():
            attribute = written.attribute.add(name=role)
            attribute.type = attribute.GRAPH
            _write(attribute.g, body, whole, role)
    outputs = list(graph.outputs)
    if graph is not whole.main:
        # A body must itself produce each of its outputs, once.
        own = {name for node in graph.nodes for name in node.outputs}
        for position, output in enumerate(outputs):
            if output not in own:
                outputs[position] = whole.fresh(output)
                proto.node.add(op_type="Identity", input=[output], output=[outputs[position]])
            own.discard(output)
    proto.output.extend(_infos(outputs, graph.output_types))


def _infos(names: Iterable[str], types: Iterable[TypeProto]) -> list[ValueInfoProto]:
    pairs = zip(names, types, strict=True)
    return [ValueInfoProto(name=name, type=type_ if type_.WhichOneof("value") else None) for name, type_ in pairs]
