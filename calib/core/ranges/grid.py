"""The integers onto which a quantizer maps a range."""

import math
from dataclasses import dataclass
from numbers import Integral

import numpy as np

from calib.core import arguments
from calib.core.errors import CalibError

Range = tuple[float, float]

LARGEST = float(np.finfo(np.float32).max)
_TINY = float(np.finfo(np.float32).tiny)


@dataclass(frozen=True)
class Grid:
    """Evenly spaced levels, one of which is zero. A symmetric grid has as many on each side: -127 to 127 at 8 bits."""

    bits: int = 8
    symmetric: bool = False
    power_of_two: bool = False

    def __post_init__(self) -> None:
        arguments.check("symmetric", self.symmetric, bool)
        arguments.check("power_of_two", self.power_of_two, bool)
        if not isinstance(self.bits, Integral) or not 2 <= int(self.bits) <= 16:
            raise CalibError(f"bits must be a whole number from 2 to 16, not {self.bits!r}")

    @property
    def steps(self) -> int:
        """One fewer than the levels."""
        return (1 << int(self.bits)) - (2 if self.symmetric else 1)

    def encode(self, low: float, high: float) -> tuple[float, int]:
        """A range's scale, and how many levels lie below zero. As in ONNX Runtime, a range of no width has scale 1."""
        low, high = max(min(low, 0.0), -LARGEST), min(max(high, 0.0), LARGEST)
        scale = (2 * max(-low, high) if self.symmetric else high - low) / self.steps
        scale = scale if scale >= _TINY else 1.0
        return scale, self.steps // 2 if self.symmetric else round(-low / scale)

    def fit(self, low: float, high: float) -> Range:
        """Widen a range until it is symmetric, and its scale a power of two, where this grid asks for that."""
        if self.symmetric:
            high = max(abs(low), abs(high))
            low = 0.0 - high
        if not self.power_of_two or low == high == 0:
            return low, high
        scale, below = self.encode(low, high)
        power = 2.0 ** math.ceil(math.log2(scale))
        if not self.symmetric:
            # Share the spare levels between the two ends, as the range itself does.
            below = min(max(below, math.ceil(-low / power)), self.steps - math.ceil(max(high, 0) / power))
        return 0.0 - below * power, (self.steps - below) * power
