"""What a model takes."""

import re

from onnx import helper

from calib.core.dataset import InputSpec
from calib.exec.graph import elements, kv_cache
from calib.exec.graph.nodes import Index

_POSITION_TABLE = re.compile(r"(?<!relative_)position_emb|embed_positions|pos_emb|wpe")


def inputs(index: Index) -> list[InputSpec]:
    """A model's inputs, in the file's order."""
    specs, positions = [], _positions(index)
    for name, type_ in zip(index.main.inputs, index.main.input_types, strict=True):
        if not type_.WhichOneof("value") and name in index.weights:
            type_ = helper.make_tensor_type_proto(index.weights[name].data_type, index.weights[name].dims)
        optional = type_.HasField("optional_type")
        type_ = type_.optional_type.elem_type if optional else type_
        kind = str(type_.WhichOneof("value")).removesuffix("_type")
        dtype, shape = elements.dtype(elements.element(type_)), elements.shape(elements.inner(type_))
        specs.append(InputSpec(name, dtype, shape, kind, not optional and name not in index.weights, positions))
    return kv_cache.mark(index, specs)


def _positions(index: Index) -> int | None:
    """The rows of the table of position embeddings, which only its name tells from any other."""
    looked_up = {node.inputs[0] for node in index.main.walk() if node.operator == "Gather"}
    tables = (index.weights[value] for value in looked_up & index.weights.keys() if _POSITION_TABLE.search(value))
    return min((table.dims[0] for table in tables if len(table.dims) == 2), default=None)
