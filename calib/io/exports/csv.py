"""A table for spreadsheets and scripts, with a row for each tensor."""

import csv
import io
import re
from collections.abc import Sequence
from pathlib import Path

from calib.io.exports.entry import ExportEntry
from calib.io.kinds import starting_with
from calib.io.outputs import write_text

COLUMNS = ("name", "key", "operator", "element_type", "min", "max", "low", "high", "scale", "zero_point")
recognizes = starting_with(",".join(f'"{column}"' for column in COLUMNS).encode())
_NOT_TEXT = re.compile(r"""[\s\d=+\-@'"#($\x00-\x1f]|\.\d|(true|false)$""", re.IGNORECASE)
"""What a spreadsheet would take for a formula, a number, a date or a truth value."""


def write(path: Path, entries: Sequence[ExportEntry]) -> None:
    """A cell with no value is empty. Text that would not stay text gains an apostrophe in front."""
    text = io.StringIO()
    table = csv.writer(text, quoting=csv.QUOTE_NONNUMERIC)
    table.writerow(COLUMNS)
    for info, tensors, choice in entries:
        extremes = [end for tensor in tensors for end in (tensor.min, tensor.max) if end is not None]
        encoding: Sequence[float | None] = [None] * 4
        if choice:
            scale, below = choice.grid.encode(choice.low, choice.high)
            encoding = choice.low, choice.high, scale, 0 if choice.grid.symmetric else below
        words = [_as_text(word) for word in (info.name, str(info.key), info.operator, info.element_type)]
        table.writerow([*words, min(extremes, default=None), max(extremes, default=None), *encoding])
    write_text(path, text.getvalue())


def _as_text(word: str) -> str:
    return f"'{word}" if _NOT_TEXT.match(word) else word
