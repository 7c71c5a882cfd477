"""Read an ONNX file. Weights in other files, and large ones, are located and hashed, never loaded."""

import copy
import os
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path, PurePosixPath

import numpy as np
import onnx
import xxhash
from google.protobuf.message import DecodeError
from onnx import ModelProto, NodeProto, TensorProto, helper

from calib.core.errors import CalibError
from calib.exec.graph.outline import OWN_FILE, outline

SMALL_BYTES = 1024
"""External tensors up to this size are read in, since shape inference needs their values."""
OUTLINE_BYTES = 16 << 20
"""From this size on, a file's own large weights stay in it, as external ones do."""
INLINE_BYTES = 1900 << 20
"""Weights up to this total leave room for the graph within the 2 GiB that an ONNX file can hold."""

Stamp = tuple[int, int, int]


@dataclass(frozen=True, eq=False)
class Model:
    """A parsed model, whose external tensors name their files relative to `folder`."""

    path: Path
    proto: ModelProto
    folder: Path
    files: list[Path]
    """The model's own file, then those of its weights."""
    digest: str
    external_digests: dict[tuple[str, int, int], bytes]
    """By `extent`."""
    stamps: dict[Path, Stamp]
    """Of the files in which weights were left."""
    locations: list[str]
    """What the model's file calls the other files that hold its weights."""

    def check_unchanged(self) -> None:
        """Call before ONNX Runtime reads weights from the files."""
        for file, stamp in self.stamps.items():
            if not file.is_file() or _stamp(file) != stamp:
                raise CalibError(f"{file} was changed or removed while its weights were in use")


def load(path: Path) -> Model:
    """Read a model, or say what is wrong with the file."""
    if not path.is_file():
        raise CalibError(f"{path} is a folder, not an ONNX file" if path.is_dir() else f"there is no model at {path}")
    if path.stat().st_size > onnx.checker.MAXIMUM_PROTOBUF:
        raise CalibError(f"{path} is past the 2 GiB that an ONNX file can hold; larger models use external weights")
    stamps = {path.resolve(): _stamp(path)}
    proto, digest = _parse(path), xxhash.xxh3_128()
    for piece in _pieces(path, 0, path.stat().st_size):
        digest.update(piece)
    external = [tensor for tensor in _tensors(proto) if tensor.data_location == TensorProto.EXTERNAL]
    files = {name: _locate(path, name) for name in dict.fromkeys(extent(tensor)[0] for tensor in external)}
    # ONNX Runtime refuses links that lead out of the folder, as those of a Hugging Face cache do.
    folder = Path(os.path.commonpath([file.parent for file in files.values()] or [path.resolve().parent]))
    digests = {}
    for tensor in external:
        name, offset, length = extent(tensor)
        hashed = xxhash.xxh3_128()
        for piece in _pieces(files[name], offset, length):
            hashed.update(piece)
        if name != OWN_FILE:
            digest.update(hashed.digest())
        if length <= SMALL_BYTES:
            tensor.raw_data = b"".join(_pieces(files[name], offset, length))
            tensor.ClearField("data_location")
            tensor.ClearField("external_data")
        else:
            location = next(entry for entry in tensor.external_data if entry.key == "location")
            location.value = files[name].relative_to(folder).as_posix()
            digests[extent(tensor)] = hashed.digest()
    stamps = {file: stamps.get(file) or _stamp(file) for file in files.values()}
    locations = [name for name in files if name != OWN_FILE]
    return Model(path, proto, folder, [path, *files.values()], digest.hexdigest(), digests, stamps, locations)


def save(proto: ModelProto, path: Path) -> None:
    """Write a model that is in memory where `load` can read it. `proto` is left unchanged."""
    tensors = list(_tensors(proto))
    if unloaded := [tensor.name for tensor in tensors if tensor.data_location == TensorProto.EXTERNAL]:
        raise CalibError(
            f"the ModelProto lacks the values of {unloaded[0]!r}, which lie in another file: "
            "give the model's path, or load it with its external data"
        )
    if sum(map(byte_size, tensors)) < INLINE_BYTES:
        path.write_bytes(proto.SerializeToString())
    else:
        onnx.save(
            copy.deepcopy(proto), path, save_as_external_data=True, location=f"{path.name}.data", convert_attribute=True
        )


def extent(tensor: TensorProto) -> tuple[str, int, int]:
    """The file, offset and length of an external tensor."""
    entries = {entry.key: entry.value for entry in tensor.external_data}
    try:
        return entries["location"], int(entries.get("offset", 0)), int(entries.get("length", 0)) or byte_size(tensor)
    except (KeyError, ValueError) as error:
        raise CalibError(f"the weight {tensor.name!r} has a damaged reference to its file: {entries}") from error


def byte_size(tensor: TensorProto) -> int:
    """How much memory a weight takes."""
    size = helper.tensor_dtype_to_np_dtype(tensor.data_type).itemsize
    for dim in tensor.dims:
        size *= dim
    return size


def _stamp(file: Path) -> Stamp:
    status = file.stat()
    return status.st_ino, status.st_size, status.st_mtime_ns


def _parse(path: Path) -> ModelProto:
    try:
        if path.stat().st_size >= OUTLINE_BYTES:
            proto = ModelProto.FromString(outline(np.memmap(path, mode="r").data))
            for weight in proto.graph.initializer:
                if any(entry.value == OWN_FILE for entry in weight.external_data):
                    weight.data_location = TensorProto.EXTERNAL
        elif (content := path.read_bytes()).startswith(b"version https://git-lfs"):
            raise CalibError(f"{path} is a Git LFS pointer, not the model itself: run `git lfs pull`")
        else:
            proto = ModelProto.FromString(content)
    except DecodeError as error:
        raise CalibError(f"{path} is cut off, or is not an ONNX model: {error}") from error
    if not proto.graph.output or not proto.opset_import:
        raise CalibError(f"{path} is cut off, or is not an ONNX model: it has no graph or no operator set")
    return proto


def _locate(model: Path, name: str) -> Path:
    if name == OWN_FILE:
        return model.resolve()
    if Path(name).is_absolute() or ".." in PurePosixPath(os.path.normpath(name)).parts:
        raise CalibError(f"{model} keeps its weights at {name!r}, outside its own folder, which ONNX does not allow")
    for folder in (model.parent, model.resolve().parent):
        if (folder / name).is_file():
            return (folder / name).resolve()
    raise CalibError(f"the weights file {model.parent / name} is missing: it must lie beside {model.name}")


def _pieces(file: Path, offset: int, length: int) -> Iterator[bytes]:
    size = file.stat().st_size
    if offset < 0 or length < 0 or offset + length > size:
        raise CalibError(
            f"the weights file {file} is cut off, or is a Git LFS pointer: "
            f"it has {size:,} bytes, and the model needs {offset + length:,}"
        )
    with file.open("rb") as stream:
        stream.seek(offset)
        for start in range(0, length, 1 << 18):
            yield stream.read(min(1 << 18, length - start))


def _tensors(proto: ModelProto) -> Iterator[TensorProto]:
    def within(nodes: Iterable[NodeProto]) -> Iterator[TensorProto]:
        for node in nodes:
            for attribute in node.attribute:
                if attribute.type == attribute.TENSOR:
                    yield attribute.t
                elif attribute.type == attribute.GRAPH:
                    yield from attribute.g.initializer
                    yield from within(attribute.g.node)

    yield from proto.graph.initializer
    for nodes in (proto.graph.node, *(function.node for function in proto.functions)):
        yield from within(nodes)
