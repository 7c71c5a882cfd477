"""The methods of a dump and a tensor that choose ranges."""

from calib.core.dump import Dump, Tensor


class RangeTensor(Tensor):
    """The part of `TensorStats` that chooses ranges."""


class RangeStats:
    """The part of `Stats` that chooses ranges."""

    dump: Dump
