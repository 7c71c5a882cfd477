"""The file that AMD Quark restores ranges from."""

import json
from collections.abc import Sequence
from pathlib import Path

from calib.io.exports.item import Item, ranged, within, write_text


def write(path: Path, items: Sequence[Item]) -> None:
    """Write the items that have a range."""
    ranges = {info.name: [[within("float32", end)] for end in choice[:2]] for info, choice in ranged(items)}
    write_text(path, json.dumps({"tensors_range": ranges}, allow_nan=False))
