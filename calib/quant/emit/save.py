"""Write a graph as an ONNX file."""

from collections.abc import Mapping
from functools import partial
from pathlib import Path

import numpy as np
import onnx

from calib.exec.graph.outline import fill_in
from calib.quant.graph import proto
from calib.quant.graph.constant import Constant
from calib.quant.graph.model import ModelGraph

MOST_INLINE_BYTES = onnx.checker.MAXIMUM_PROTOBUF - (64 << 20)
"""Beyond this, the weights go to a file of their own, one at a time."""
MOST_INLINE_BLOCK_BYTES = 256 << 20
"""Likewise for 4-bit models. To load weights inside the model's file takes three times their size."""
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
                stream.write(_content(large[tensor.name]))
        path.write_bytes(model.SerializeToString())
        return files
    # To put the weights into the model and then serialize it would hold them three times.
    small = [tensor for tensor in model.graph.initializer if tensor.name not in large]
    del model.graph.initializer[:]
    model.graph.initializer.extend(small)
    for tensor in tensors:
        tensor.ClearField("data_location")
    with path.open("wb") as stream:
        stream.writelines(
            fill_in(model, [(t, large[t.name].nbytes, partial(_content, large[t.name])) for t in tensors])
        )
    return files


def _content(constant: Constant) -> memoryview:
    content = np.ascontiguousarray(constant.load()).reshape(-1).view(np.uint8)
    assert len(content) == constant.nbytes, "the file already states that length"
    return content.data
