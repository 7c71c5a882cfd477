"""How the models of a pipeline connect."""

from pathlib import Path
from typing import NamedTuple

Port = tuple[int, int]
"""(model, IO)."""


class Wiring(NamedTuple):
    """Models that run in order for each sample. One model alone needs only `models`."""

    models: list[Path]
    edges: tuple[tuple[Port, Port], ...] = ()
    """From an output to an input of a later model."""
    inputs: tuple[Port, ...] = ()
    """The order in which data lists the inputs that no edge feeds, if that is not the models' own order."""
    files: tuple[Path, ...] = ()
    """Where this was read from."""
