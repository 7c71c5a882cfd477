"""The file that AMD Quark restores ranges from."""

import json
from collections.abc import Sequence
from pathlib import Path

from calib.io.exports.entry import ExportEntry, ranged, within
from calib.io.kinds import starting_with
from calib.io.outputs import write_text

recognizes = starting_with(rb'\{"tensors_range": ')


def write(path: Path, entries: Sequence[ExportEntry]) -> None:
    """Write the entries that have a range."""
    ranges = {info.name: [[within("float32", end)] for end in choice[:2]] for info, choice in ranged(entries)}
    write_text(path, json.dumps({"tensors_range": ranges}, allow_nan=False))
