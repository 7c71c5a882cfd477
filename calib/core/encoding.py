"""How real numbers are stored as integers: real = scale * (integer - zero_point). The only code that rounds."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cache
from typing import Any, NamedTuple, Self

import numpy as np
from numpy.typing import NDArray

from calib.core.ranges.grid import Grid, Range

Array = NDArray[Any]

_PIECE = 1 << 17
ACTIVATION_TYPES = ("uint8", "int8", "int16", "uint16")


@cache
def grid(dtype: str, symmetric: bool) -> Grid:
    """The levels that an activation of this type has."""
    return Grid(np.iinfo(dtype).bits, symmetric)


class Block(NamedTuple):
    """Each run of `size` values along `axis` has a scale of its own. The last run may be shorter."""

    axis: int
    size: int


@dataclass(frozen=True, eq=False)
class Encoding:
    """The integer form of one tensor."""

    dtype: str
    scale: Array
    """float32. A scalar, or of the tensor's rank with size 1 on each axis along which it is the same."""
    zero_point: Array
    """Of the scale's shape."""
    levels: tuple[int, int]
    """The least and the greatest integer in use, which may be fewer than the type holds."""
    dynamic: tuple[int, ...] = ()
    """Axes over which the running model finds the tensor's peak. It divides by that first, so `scale` is relative."""
    block: Block | None = None
    """With one, the scale has the tensor's shape, but for one value for each block along the block's axis."""

    @classmethod
    def of_range(cls, low: float, high: float, dtype: str, symmetric: bool = False) -> Self:
        """One scale for a whole tensor. The range is widened to hold zero, which is always exact."""
        limits = np.iinfo(dtype)
        scale, below = grid(dtype, symmetric).encode(low, high)
        zero_point = limits.min + below + symmetric
        return cls(dtype, np.array(scale, np.float32), np.array(zero_point, dtype), (limits.min, limits.max))

    @classmethod
    def of_peaks(cls, peaks: Array, limit: int = 127) -> Self:
        """Symmetric int8, in which each of these magnitudes becomes `limit`."""
        # A channel of zeros gets a scale that is small, but whose product with another does not underflow.
        largest = peaks.max() or 1.0
        scale = np.where(peaks > largest * 1e-12, peaks, largest * 1e-6) / limit
        return cls.of_scale(np.maximum(scale, 1e-30), "int8", limit)

    @classmethod
    def of_scale(cls, scale: Array, dtype: str, limit: int) -> Self:
        """Symmetric, with integers from -limit to limit."""
        return cls(dtype, np.asarray(scale, np.float32), np.zeros(np.shape(scale), dtype), (-limit, limit))

    @classmethod
    def of_blocks(cls, scale: Array, zero_point: Array, bits: int, block: Block, stored_as: type[np.floating]) -> Self:
        """Unsigned integers of 4 or 8 bits, each in a byte. The scales are made exact in the type that stores them."""
        exact = np.maximum(scale, np.finfo(stored_as).smallest_subnormal).astype(stored_as, copy=False)
        return cls("uint8", exact.astype(np.float32, copy=False), zero_point, (0, 2**bits - 1), block=block)

    @property
    def axis(self) -> int | None:
        """The one axis along which the scale varies. None if there is no such axis, or if there are several."""
        varying = [axis for axis, size in enumerate(self.scale.shape) if size > 1]
        return varying[0] if len(varying) == 1 else None

    @property
    def bits(self) -> int:
        """Of the type, as it is stored."""
        return self.levels[1].bit_length() if self.block else int(np.iinfo(self.dtype).bits)

    @property
    def range(self) -> Range:
        """The least and the greatest real number that it can hold."""
        low, high = (self.dequantize(np.array(level)) for level in self.levels)
        return float(low.min()), float(high.max())

    def quantize(self, values: Array) -> Array:
        """The nearest integers."""
        if self.block:
            return self._by_block(Encoding.quantize, values, self.block, self.dtype)
        if values.size > _PIECE and len(values) > 1:
            return self._by_rows(values)
        # float32 has 24 bits, too few for the 32 of a bias.
        steps = np.asarray(np.divide(values, self.scale, dtype=np.float64 if self.bits > 16 else np.float32))
        np.rint(steps, out=steps)
        if self.zero_point.any():
            steps += self.zero_point
        return steps.clip(*self.levels, out=steps).astype(self.dtype)

    def _by_rows(self, values: Array) -> Array:
        """`quantize` in pieces that stay in the cache, and that take no second copy of a large weight."""
        integers, step = np.empty(values.shape, self.dtype), max(_PIECE * len(values) // values.size, 1)
        varies = self.scale.ndim == values.ndim and len(self.scale) > 1
        for rows in (slice(start, start + step) for start in range(0, len(values), step)):
            part = replace(self, scale=self.scale[rows], zero_point=self.zero_point[rows]) if varies else self
            integers[rows] = part.quantize(values[rows])
        return integers

    def dequantize(self, integers: Array) -> Array:
        """The real numbers that integers stand for."""
        if self.block:
            return self._by_block(Encoding.dequantize, integers, self.block, "float32")
        values = integers.astype(np.float32)
        if self.zero_point.any():
            values = values - self.zero_point.astype(np.float32)
        return np.asarray(values * self.scale)

    def round(self, values: Array) -> Array:
        """The nearest real numbers that it can hold."""
        return self.dequantize(self.quantize(values))

    def as_json(self) -> dict[str, Any]:
        """A description. The scales of a weight's channels are many, and are left to the model's file."""
        if self.block:
            sizes = {"axis": self.block.axis, "block": self.block.size, "scales": self.scale.size}
            return {"type": f"uint{self.bits}", **sizes, "levels": list(self.levels)}
        if self.scale.size > 1:
            return {"type": self.dtype, "axis": self.axis, "scales": self.scale.size, "levels": list(self.levels)}
        numbers = {"scale": self.scale.item(), "zero_point": self.zero_point.item(), "range": list(self.range)}
        return {"type": self.dtype, **numbers, "dynamic": bool(self.dynamic)}

    def _by_block(self, convert: Callable[["Encoding", Array], Array], values: Array, block: Block, to: str) -> Array:
        result = np.empty_like(values, to)
        source, target, scales, zero_points = (
            each.swapaxes(0, block.axis) for each in (values, result, self.scale, self.zero_point)
        )
        for at, (scale, zero_point) in enumerate(zip(scales, zero_points, strict=True)):
            rows = slice(at * block.size, (at + 1) * block.size)
            target[rows] = convert(Encoding(self.dtype, scale, zero_point, self.levels), source[rows])
        return result
