"""The table of other tools' formats."""

from collections.abc import Callable
from typing import NamedTuple

from calib.io.exports import aimet, csv, one, ort, quark, tensorrt


class Format(NamedTuple):
    """`write(path, items)` writes the file."""

    write: Callable[..., None]
    by_name: bool = True
    """It has an item for each name of one model. Otherwise it has one for each tensor, of any number of models."""
    holds_ranges: bool = True
    signed_bytes: bool = False
    """Its reader knows only symmetric int8."""
    constants: bool = True
    """Its reader fails without an entry for a weight in a Constant node. AIMET would take that for an activation."""


FORMATS = {
    "ort": Format(ort.write),
    "tensorrt": Format(tensorrt.write, signed_bytes=True),
    "aimet": Format(aimet.write, constants=False),
    "quark": Format(quark.write),
    "one": Format(one.write, by_name=False, holds_ranges=False),
    "csv": Format(csv.write, by_name=False),
}
