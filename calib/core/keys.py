"""A tensor's position in the user's model."""

from typing import NamedTuple

KINDS = ("ops", "inputs", "outputs")


class Key(NamedTuple):
    """Where a tensor is defined. Prints as the expression that looks it up, such as `ops[0, 0, 12]`."""

    kind: str
    """The map that holds it: "ops", "inputs", or "outputs" for a graph output that no operation or input defines."""
    model: int
    subgraph: int
    position: int
    """In the subgraph's list of nodes, inputs or outputs."""
    output: int = 0
    """Which output of the operation."""

    def __str__(self) -> str:
        return f"{self.kind}{list(self[1:] if self.output else self[1:4])}"
