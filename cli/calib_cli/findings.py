"""Print a dump's findings."""

from typing import TYPE_CHECKING

from calib_cli import terminal

if TYPE_CHECKING:
    from calib import Stats


def say_findings(stats: "Stats") -> None:
    """Print the findings, worst first, after a blank line."""
    from calib.core.findings import NOTHING

    terminal.say("", *([line for finding in stats.findings() for line in finding.lines()] or [NOTHING]))
