"""Leave a model's large weights in its file, by turning them into references to where they lie.

Parsing a weight, writing it into a segment and parsing it again in ONNX Runtime would copy it four times. For a large
model that takes longer than running a hundred samples.
"""

from collections.abc import Callable, Iterator, Sequence

from google.protobuf.message import DecodeError
from onnx import GraphProto, ModelProto, TensorProto

OWN_FILE = "."
"""Stands for the model's file in a reference."""
LARGE_BYTES = 64 << 10

_PATH = (ModelProto.GRAPH_FIELD_NUMBER, GraphProto.INITIALIZER_FIELD_NUMBER, TensorProto.RAW_DATA_FIELD_NUMBER)


def outline(content: memoryview) -> bytes:
    """The serialized model `content` without the data of its main graph's large initializers."""
    try:
        return b"".join(_rewrite(content, 0, len(content), _PATH))
    except IndexError as error:
        raise DecodeError("it ends within a field") from error


def fill_in(
    model: ModelProto, weights: Sequence[tuple[TensorProto, int, Callable[[], memoryview]]]
) -> Iterator[bytes | memoryview]:
    """The pieces of a serialized model that has more initializers: the reverse of `outline`.

    Each of `weights` is a tensor with no data, its size in bytes, and what gives the data. `model` is used up.
    """
    graph_tag, initializer_tag, data_tag = (_varint(number << 3 | 2) for number in _PATH)
    heads = []
    for tensor, size, _ in weights:
        head = tensor.SerializeToString() + data_tag + _varint(size)
        heads.append(initializer_tag + _varint(len(head) + size) + head)
    graph = model.graph.SerializeToString()
    # Tools tell an ONNX file by its first fields.
    yield ModelProto(ir_version=model.ir_version, producer_name=model.producer_name).SerializeToString()
    for written in ("ir_version", "producer_name", "graph"):
        model.ClearField(written)
    yield graph_tag + _varint(len(graph) + sum(map(len, heads)) + sum(size for _, size, _ in weights)) + graph
    for head, (_, _, load) in zip(heads, weights, strict=True):
        yield head
        yield load()
    # The operator sets come last, as usual, so a file that was cut off lacks them.
    yield model.SerializeToString()


def _rewrite(content: memoryview, position: int, stop: int, path: tuple[int, ...]) -> Iterator[bytes]:
    kept = position
    while position < stop:
        field = position
        tag, position = _read_varint(content, position)
        wire_type = tag & 7
        if wire_type in (1, 5):
            position += 8 if wire_type == 1 else 4
            continue
        length, start = _read_varint(content, position)
        position = start + (length if wire_type == 2 else 0)
        if wire_type not in (0, 2) or tag < 8 or position > stop:
            raise DecodeError("a field is malformed, or ends past the end of the file")
        if wire_type == 2 and tag >> 3 == path[0] and length >= LARGE_BYTES:
            yield bytes(content[kept:field])
            kept = position
            if len(path) == 1:
                yield _reference(start, length)
            else:
                inner = b"".join(_rewrite(content, start, position, path[1:]))
                yield _varint(tag) + _varint(len(inner)) + inner
    yield bytes(content[kept:stop])


def _reference(offset: int, length: int) -> bytes:
    tensor = TensorProto()
    for key, value in (("location", OWN_FILE), ("offset", offset), ("length", length)):
        tensor.external_data.add(key=key, value=str(value))
    return tensor.SerializeToString()


def _read_varint(content: memoryview, position: int) -> tuple[int, int]:
    value = 0
    for shift in range(0, 70, 7):
        byte = content[position]
        value, position = value | (byte & 127) << shift, position + 1
        if byte < 128:
            return value, position
    raise DecodeError("a number is malformed")


def _varint(value: int) -> bytes:
    return bytes([value]) if value < 128 else bytes([value & 127 | 128]) + _varint(value >> 7)
