"""The methods of a dump and a tensor that serve a notebook."""

from calib.core.dump import Dump, Tensor


class InspectTensor(Tensor):
    """The part of `TensorStats` that serves a notebook."""


class InspectStats:
    """The part of `Stats` that serves a notebook."""

    dump: Dump
