"""Questions about ONNX types."""

import math
from typing import Any

import numpy as np
from onnx import TensorProto, TypeProto, helper

NATIVE_FLOATS = {TensorProto.FLOAT, TensorProto.FLOAT16, TensorProto.DOUBLE}
FLOATS = {code for name, code in TensorProto.DataType.items() if "FLOAT" in name} | NATIVE_FLOATS
WIDENED = {code for code in TensorProto.DataType.values() if code >= TensorProto.BFLOAT16}
"""Types that ONNX Runtime cannot exchange with NumPy. They pass as float32, which holds each of their values."""


def inner(type_: TypeProto) -> TypeProto:
    """What a sequence or an optional holds, at any depth."""
    kind = type_.WhichOneof("value")
    return inner(getattr(type_, kind).elem_type) if kind in ("sequence_type", "optional_type") else type_


def element(type_: TypeProto) -> int:
    """The element type of a tensor, or of the tensors in a sequence or an optional; 0 for anything else."""
    return type_.tensor_type.elem_type or inner(type_).tensor_type.elem_type


def dtype(code: int) -> np.dtype[Any]:
    """NumPy's type for an element type, and `object` for none."""
    return helper.tensor_dtype_to_np_dtype(code) if code else np.dtype(object)


def host_dtype(code: int) -> np.dtype[Any]:
    """The type of the arrays in which the executor holds an element type."""
    return dtype(TensorProto.FLOAT if code in WIDENED else code)


def shape(type_: TypeProto) -> tuple[int | str | None, ...] | None:
    """A size, a symbol or None for each axis; None if the rank is unknown."""
    if not type_.tensor_type.HasField("shape"):
        return None
    dims = type_.tensor_type.shape.dim
    return tuple(d.dim_value if d.HasField("dim_value") and d.dim_value >= 0 else d.dim_param or None for d in dims)


def least_bytes(type_: TypeProto) -> int:
    """The size of a tensor, taking open dimensions as 1."""
    return math.prod(size for size in shape(type_) or () if isinstance(size, int)) * dtype(element(type_)).itemsize


def shapeless(type_: TypeProto) -> TypeProto:
    """A copy that promises nothing about shape."""
    copy = TypeProto()
    copy.CopyFrom(type_)
    if inner(copy).HasField("tensor_type"):
        inner(copy).tensor_type.ClearField("shape")
    return copy


def parse(text: str) -> TypeProto:
    """Read a type as ONNX Runtime writes it, such as `seq(tensor(float))`."""
    kind, _, rest = text.removesuffix(")").partition("(")
    if kind == "seq":
        return helper.make_sequence_type_proto(parse(rest))
    if kind == "optional":
        return helper.make_optional_type_proto(parse(rest))
    if kind == "map":
        key, _, value = rest.partition(",")
        return helper.make_map_type_proto(TensorProto.DataType.Value(key.upper()), parse(value))
    if kind == "sparse_tensor":
        return helper.make_sparse_tensor_type_proto(TensorProto.DataType.Value(rest.upper()), None)
    return helper.make_tensor_type_proto(TensorProto.DataType.Value((rest or kind).upper()), None)


def spell(type_: TypeProto) -> str:
    """Write a type as ONNX Runtime does."""
    if type_.HasField("sequence_type"):
        return f"seq({spell(type_.sequence_type.elem_type)})"
    if type_.HasField("optional_type"):
        return f"optional({spell(type_.optional_type.elem_type)})"
    if type_.HasField("map_type"):
        return f"map({TensorProto.DataType.Name(type_.map_type.key_type).lower()},{spell(type_.map_type.value_type)})"
    return f"tensor({TensorProto.DataType.Name(type_.tensor_type.elem_type).lower()})"
