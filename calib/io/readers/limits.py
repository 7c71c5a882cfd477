"""The sizes past which data is refused. docs/data.md lists them."""

from calib.core.errors import CalibError

SAMPLE_BYTES = 4 << 30
ITEMS = 1_000_000_000
FILES = 10_000_000
DEPTH = 64
ARRAYS = 10_000
PIXELS = 160_000_000
LINE_CHARACTERS = 16 << 20
TOKENS = 8192
"""In a text for a model whose own limit is not known."""
JSON_BYTES = 128 << 20


def check(what: str, amount: int, limit: int, unit: str) -> None:
    """Refuse an amount that is past its limit."""
    if amount > limit:
        raise CalibError(f"{what} has {amount:,} {unit}, which is past the limit of {limit:,}")
