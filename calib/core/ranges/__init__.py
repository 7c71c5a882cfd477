"""Choose ranges for a quantizer, as pure functions of a tensor's statistics."""

from calib.core.ranges.grid import Grid, Range
from calib.core.ranges.masks import RealValues, real_values
from calib.core.ranges.methods import METHODS, choose, squared_error
from calib.core.ranges.policy import Override, RangeChoice, Ranges, choose_all, choose_each, union

__all__ = [
    "METHODS",
    "Grid",
    "Override",
    "Range",
    "RangeChoice",
    "Ranges",
    "RealValues",
    "choose",
    "choose_all",
    "choose_each",
    "real_values",
    "squared_error",
    "union",
]
