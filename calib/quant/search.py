"""Try candidates on real data, and keep the best."""

from typing import NamedTuple


class Outcome(NamedTuple):
    """What a search found."""

    def lines(self) -> list[str]:
        """For the summary."""
        return []
