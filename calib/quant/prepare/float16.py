"""Make a float16 model compute in float32, beside which alone ONNX Runtime has integer kernels."""

import numpy as np
from onnx import TensorProto, TypeProto, numpy_helper

from calib.exec.graph.nodes import Node
from calib.quant.graph.model import ModelGraph, operation, set_attributes


def widen(graph: ModelGraph) -> None:
    """Rewrite in place. The model's inputs and outputs keep their types."""
    main, nodes = graph.main, graph.nodes()
    for node in nodes:
        _widen_attributes(node)
        for body in node.bodies.values():
            body.input_types, body.output_types = [*map(_wide, body.input_types)], [*map(_wide, body.output_types)]
    inputs, outputs = (
        {name: graph.fresh(f"{name}_float32") for name, type_ in zip(*side, strict=True) if _wide(type_) != type_}
        for side in ((main.inputs, main.input_types), (main.outputs, main.output_types))
    )
    names = outputs | inputs
    for node in nodes:
        node.inputs, node.outputs = ([names.get(name, name) for name in side] for side in (node.inputs, node.outputs))
        for body in node.bodies.values():
            body.outputs = [names.get(name, name) for name in body.outputs]
    graph.constants = {
        names.get(name, name): constant.astype(np.float32) if constant.dtype == np.float16 else constant
        for name, constant in graph.constants.items()
    }
    graph.aliases |= {new: [old] for old, new in names.items()}
    main.nodes[:0] = [operation("Cast", [old], new, to=TensorProto.FLOAT) for old, new in inputs.items()]
    results = {old: new for old, new in outputs.items() if old not in inputs}
    main.nodes += [operation("Cast", [new], old, f"{new}_Cast", to=TensorProto.FLOAT16) for old, new in results.items()]
    graph.reindex()


def _wide(type_: TypeProto) -> TypeProto:
    wide = TypeProto()
    wide.CopyFrom(type_)
    inner = wide
    while (kind := inner.WhichOneof("value")) in ("sequence_type", "optional_type"):
        inner = getattr(inner, kind).elem_type
    if kind == "tensor_type" and inner.tensor_type.elem_type == TensorProto.FLOAT16:
        inner.tensor_type.elem_type = TensorProto.FLOAT
    return wide


def _widen_attributes(node: Node) -> None:
    for attribute in node.proto.attribute:
        if attribute.name in ("to", "dtype") and attribute.i == TensorProto.FLOAT16:
            set_attributes(node, **{attribute.name: TensorProto.FLOAT})
        elif attribute.t.data_type == TensorProto.FLOAT16:
            wide = numpy_helper.from_array(numpy_helper.to_array(attribute.t).astype(np.float32))
            set_attributes(node, **{attribute.name: wide})
        elif attribute.HasField("tp"):
            set_attributes(node, **{attribute.name: _wide(attribute.tp)})
