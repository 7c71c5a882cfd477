"""The options of every verb that reads data."""

from typing import Any


def data_options() -> dict[str, Any]:
    """How DATA is read."""
    return {}
