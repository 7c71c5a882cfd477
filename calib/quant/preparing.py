"""Bring a model into the form that ONNX Runtime's quantizer handles well. What it computes does not change."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np
from onnx import NodeProto, TensorProto, TypeProto, numpy_helper, version_converter

from calib.core.errors import CalibError
from calib.exec.graph import indexing
from calib.exec.graph.nodes import Index
from calib.quant import folding, fusing
from calib.quant.network import Network, operation


class Prepared(NamedTuple):
    """A network, and a sentence for each change that its user must know of."""

    network: Network
    notes: list[str]
    decided: dict[str, Any]
    """The fixed inputs by which an If was folded away."""


def prepare(index: Index, fixed: Mapping[str, Any], opset: int) -> Prepared:
    """Fold, fuse, and upgrade to at least `opset`. `fixed` holds the inputs that always have one value."""
    network, notes = Network.of(index), []
    main = network.main
    inputs = [pair for pair in zip(main.inputs, main.input_types, strict=True) if pair[0] not in network.weights]
    main.inputs, main.input_types = [name for name, _ in inputs], [type_ for _, type_ in inputs]
    if any(array.dtype == np.float16 for array in network.weights.values()):
        _widen(network)
        notes.append("What was float16 and is not quantized is now float32; inputs and outputs keep their types.")
    decided = {name: fixed[name] for name in sorted(folding.fold(network, fixed))}
    for name, value in decided.items():
        notes.append(f"Only the branch for {name}={value.tolist()} remains: the model refuses any other value.")
    if network.opsets.get("", opset) < opset:
        network = _upgraded(network, opset)
        folding.fold(network, {})
    fusing.fuse(network, folding.shapes(network))
    return Prepared(network, notes, decided)


def _upgraded(network: Network, opset: int) -> Network:
    proto, large = network.skeleton()
    # Weights go in as inputs, which spares copying them and has no limit of size.
    for position, tensor in reversed(list(enumerate(proto.graph.initializer))):
        if tensor.name in large:
            info = proto.graph.input.add(name=tensor.name)
            info.type.tensor_type.elem_type = tensor.data_type
            for size in tensor.dims:
                info.type.tensor_type.shape.dim.add(dim_value=size)
            del proto.graph.initializer[position]
    try:
        proto = version_converter.convert_version(proto, opset)
    except (RuntimeError, version_converter.ConvertError) as error:
        raise CalibError(
            f"quantizing needs opset {opset}, and {network.model.path} cannot be upgraded from opset "
            f"{network.opsets['']}: export it again at a later one. The converter said: {error}"
        ) from error
    upgraded = Network.of(indexing.index(replace(network.model, proto=proto)))
    main = replace(network.main, nodes=upgraded.main.nodes)
    weights, taken = upgraded.weights | large, upgraded.taken | network.taken
    return replace(network, main=main, weights=weights, opsets=upgraded.opsets, taken=taken)


def _widen(network: Network) -> None:
    """Compute in float32, beside which alone ONNX Runtime has integer kernels and scales are precise."""
    network.weights = {n: a.astype(np.float32) if a.dtype == np.float16 else a for n, a in network.weights.items()}
    main = network.main
    for node in main.walk():
        node.proto = _widened_attributes(node.proto)
        for body in node.bodies.values():
            body.input_types, body.output_types = [*map(_wide, body.input_types)], [*map(_wide, body.output_types)]
    inputs, outputs = (
        {name: network.fresh(f"{name}_float32") for name, type_ in zip(*side, strict=True) if _wide(type_) != type_}
        for side in ((main.inputs, main.input_types), (main.outputs, main.output_types))
    )
    names = outputs | inputs
    for graph in network.graphs():
        for node in graph.nodes:
            node.inputs, node.outputs = ([names.get(n, n) for n in side] for side in (node.inputs, node.outputs))
        if graph is not main:
            graph.outputs = [names.get(name, name) for name in graph.outputs]
    network.weights = {names.get(name, name): array for name, array in network.weights.items()}
    network.origins |= {new: [old] for old, new in names.items()}
    main.nodes[:0] = [operation("Cast", [old], new, to=TensorProto.FLOAT) for old, new in inputs.items()]
    main.nodes += [operation("Cast", [outputs[o]], o, to=TensorProto.FLOAT16) for o in outputs if o not in inputs]


def _wide(type_: TypeProto) -> TypeProto:
    if type_.tensor_type.elem_type != TensorProto.FLOAT16:
        return type_
    wide = TypeProto.FromString(type_.SerializeToString())
    wide.tensor_type.elem_type = TensorProto.FLOAT
    return wide


def _widened_attributes(source: NodeProto) -> NodeProto:
    proto = NodeProto.FromString(source.SerializeToString())
    for attribute in proto.attribute:
        if attribute.name in ("to", "dtype") and attribute.i == TensorProto.FLOAT16:
            attribute.i = TensorProto.FLOAT
        elif attribute.t.data_type == TensorProto.FLOAT16:
            attribute.t.CopyFrom(numpy_helper.from_array(numpy_helper.to_array(attribute.t).astype(np.float32)))
    return proto
