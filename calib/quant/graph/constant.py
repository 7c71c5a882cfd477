"""A constant of the model, which stays on disk until its values are needed."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
from onnx import TensorProto, helper, numpy_helper

from calib.core.encoding import Array
from calib.exec.graph.load import Model, extent


@dataclass(frozen=True, eq=False)
class Constant:
    """A shape and a type, and a way to get the values. Changes are lazy too, so that nothing large is held."""

    shape: tuple[int, ...]
    dtype: np.dtype[Any]
    load: Callable[[], Array]
    """May read the values anew on each call. The result must not be written to, unless it is `private`."""
    private: bool = False
    """Whether each call gives memory that nothing else holds."""

    @classmethod
    def of(cls, array: Array) -> "Constant":
        """One that is held in memory."""
        return cls(array.shape, array.dtype, lambda: array)

    @classmethod
    def stored(cls, tensor: TensorProto, model: Model) -> "Constant":
        """An initializer of a model's file."""
        if tensor.data_location != TensorProto.EXTERNAL:
            return cls.of(numpy_helper.to_array(tensor))
        dtype = helper.tensor_dtype_to_np_dtype(tensor.data_type)
        return cls(tuple(tensor.dims), dtype, partial(_read, tensor, model), private=True)

    @property
    def ndim(self) -> int:
        """How many axes it has."""
        return len(self.shape)

    @property
    def size(self) -> int:
        """How many elements it has."""
        return math.prod(self.shape)

    @property
    def nbytes(self) -> int:
        """The memory that it takes when loaded."""
        return self.size * self.dtype.itemsize

    def scaled(self, factors: Array) -> "Constant":
        """Multiplied by factors that broadcast to its shape."""

        def load() -> Array:
            values = self.load()
            result = values if self.private else np.empty_like(values)
            return np.asarray(np.multiply(values, factors, out=result, casting="same_kind"))

        return Constant(self.shape, self.dtype, load, private=True)

    def transposed(self, order: Sequence[int]) -> "Constant":
        """With its axes in another order."""
        shape = tuple(self.shape[axis] for axis in order)
        return Constant(shape, self.dtype, lambda: self.load().transpose(order), self.private)

    def reshaped(self, shape: Sequence[int]) -> "Constant":
        """With the same elements in another shape, in which no size is left open."""
        return Constant(tuple(shape), self.dtype, lambda: self.load().reshape(shape), self.private)

    def astype(self, dtype: type[np.generic]) -> "Constant":
        """Converted to another type."""
        return Constant(self.shape, np.dtype(dtype), lambda: self.load().astype(dtype, copy=False), self.private)


def _read(tensor: TensorProto, model: Model) -> Array:
    model.check_unchanged()
    name, offset, length = extent(tensor)
    content = np.fromfile(model.folder / name, np.uint8, length, offset=offset)
    dtype = helper.tensor_dtype_to_np_dtype(tensor.data_type)
    if length == math.prod(tensor.dims) * dtype.itemsize:
        return content.view(dtype).reshape(tensor.dims)
    packed = TensorProto(data_type=tensor.data_type, dims=tensor.dims, raw_data=content.tobytes())
    return numpy_helper.to_array(packed)


def along(values: Array, axis: int, rank: int) -> Array:
    """A vector in the shape that broadcasts along `axis` of a tensor of `rank` axes."""
    return values.reshape(-1, *[1] * (rank - 1 - axis % rank)).astype(np.float32)


def peaks(array: Array, axes: tuple[int, ...]) -> Array:
    """The largest magnitudes over some axes, which stay with size 1."""
    return np.asarray(np.maximum(array.max(axes, keepdims=True), -array.min(axes, keepdims=True)))


def channel_vector(constant: Constant | None, channels: int, axis: int) -> Array | None:
    """A float constant as one value for each channel, if it broadcasts along the negative `axis` and no other."""
    if constant is None or constant.dtype not in (np.float32, np.float16) or constant.size not in (1, channels):
        return None
    if constant.size > 1 and (constant.ndim < -axis or constant.shape[axis] != channels):
        return None
    return np.broadcast_to(constant.load().reshape(-1), channels)
