"""Write a graph as an ONNX file."""

from collections.abc import Mapping
from pathlib import Path

import onnx

from calib.quant.graph import proto
from calib.quant.graph.model import ModelGraph

MOST_INLINE_BYTES = onnx.checker.MAXIMUM_PROTOBUF - (64 << 20)
"""Beyond this, the weights go to a file of their own, one at a time."""
MOST_INLINE_BLOCK_BYTES = 256 << 20
"""Likewise for 4-bit models. To write or load weights inside the model's file takes three times their size."""
_ALIGNMENT = 1 << 16
"""At which every system can map a weight straight from its file."""


def save(graph: ModelGraph, path: Path, metadata: Mapping[str, str], blocks: bool = False) -> list[Path]:
    """Give the files that were written: the model, and its weights if they lie beside it."""
    model, large = proto.skeleton(graph)
    model.producer_name = "calib"
    onnx.helper.set_model_props(model, {**{each.key: each.value for each in model.metadata_props}, **metadata})
    tensors = [tensor for tensor in model.graph.initializer if tensor.name in large]
    for tensor in tensors:
        tensor.ClearField("external_data")
    files = [path]
    most = MOST_INLINE_BLOCK_BYTES if blocks else MOST_INLINE_BYTES
    if model.ByteSize() + sum(constant.nbytes for constant in large.values()) > most:
        files.append(path.with_name(f"{path.name}.data"))
        with files[1].open("wb") as stream:
            for tensor in tensors:
                stream.write(bytes(-stream.tell() % _ALIGNMENT))
                extent = {"location": files[1].name, "offset": stream.tell(), "length": large[tensor.name].nbytes}
                for key, value in extent.items():
                    tensor.external_data.add(key=key, value=str(value))
                stream.write(large[tensor.name].load().tobytes())
    else:
        for tensor in tensors:
            tensor.ClearField("data_location")
            tensor.raw_data = large[tensor.name].load().tobytes()
    path.write_bytes(model.SerializeToString())
    return files
