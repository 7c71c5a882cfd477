"""What a long quantization tells whoever is waiting for it."""

from collections.abc import Callable
from typing import NamedTuple


class Status(NamedTuple):
    """Where the work stands."""

    stage: str
    done: int
    total: int | None
    """How much the stage holds at most, if that is known."""
    best: str = ""
    """The best score so far, as text."""


Watcher = Callable[[Status], None]
