"""How real numbers are stored as integers: real = scale * (integer - zero_point). The only code that rounds."""

from dataclasses import dataclass
from typing import Any, Self

import numpy as np
from numpy.typing import NDArray

from calib.core.ranges.grid import Grid, Range

Array = NDArray[Any]

ACTIVATION_TYPES = ("uint8", "int8", "int16", "uint16")


def grid(dtype: str, symmetric: bool) -> Grid:
    """The levels that an activation of this type has."""
    return Grid(np.iinfo(dtype).bits, symmetric)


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

    @property
    def axis(self) -> int | None:
        """The one axis along which the scale varies. None if there is no such axis, or if there are several."""
        varying = [axis for axis, size in enumerate(self.scale.shape) if size > 1]
        return varying[0] if len(varying) == 1 else None

    @property
    def bits(self) -> int:
        """Of the type."""
        return int(np.iinfo(self.dtype).bits)

    @property
    def range(self) -> Range:
        """The least and the greatest real number that it can hold."""
        low, high = (self.dequantize(np.array(level)) for level in self.levels)
        return float(low.min()), float(high.max())

    def quantize(self, values: Array) -> Array:
        """The nearest integers."""
        # float32 has 24 bits, too few for the 32 of a bias.
        steps = np.asarray(np.divide(values, self.scale, dtype=np.float64 if self.bits > 16 else np.float32))
        np.rint(steps, out=steps)
        if self.zero_point.any():
            steps += self.zero_point
        return steps.clip(*self.levels, out=steps).astype(self.dtype)

    def dequantize(self, integers: Array) -> Array:
        """The real numbers that integers stand for."""
        values = integers.astype(np.float32)
        if self.zero_point.any():
            values = values - self.zero_point.astype(np.float32)
        return np.asarray(values * self.scale)

    def round(self, values: Array) -> Array:
        """The nearest real numbers that it can hold."""
        return self.dequantize(self.quantize(values))

    def as_json(self) -> dict[str, Any]:
        """A description. The scales of a weight's channels are many, and are left to the model's file."""
        if self.scale.size > 1:
            return {"type": self.dtype, "axis": self.axis, "scales": self.scale.size, "levels": list(self.levels)}
        numbers = {"scale": self.scale.item(), "zero_point": self.zero_point.item(), "range": list(self.range)}
        return {"type": self.dtype, **numbers, "dynamic": bool(self.dynamic)}
