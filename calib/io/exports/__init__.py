"""The table of other tools' formats."""

from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

from calib.io.exports import aimet, csv, one, ort, quark, tensorrt
from calib.io.kinds import OutputKind


class Format(NamedTuple):
    """`write(path, entries)` writes the file. A format that has versions takes one as a third argument."""

    write: Callable[..., None]
    recognizes: Callable[[Path], bool]
    """Whether a file is an export in this format."""
    text: bool = True
    by_name: bool = True
    """It has an entry for each name of one model. Otherwise it has one for each tensor, of any number of models."""
    holds_ranges: bool = True
    signed_bytes: bool = False
    """Its reader knows only symmetric int8."""
    constants: bool = True
    """Its reader fails without an entry for a weight in a Constant node. AIMET would take that for an activation."""

    @property
    def kind(self) -> OutputKind:
        """For the rule of what an output may replace, exports of all formats are one kind."""
        return OutputKind("an export", lambda path: any(form.recognizes(path) for form in FORMATS.values()), self.text)


FORMATS = {
    "ort": Format(ort.write, ort.recognizes),
    "tensorrt": Format(tensorrt.write, tensorrt.recognizes, signed_bytes=True),
    "aimet": Format(aimet.write, aimet.recognizes, constants=False),
    "quark": Format(quark.write, quark.recognizes),
    "one": Format(one.write, one.recognizes, text=False, by_name=False, holds_ranges=False),
    "csv": Format(csv.write, csv.recognizes, by_name=False),
}
