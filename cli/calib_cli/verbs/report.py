"""`calib report`."""

from pathlib import Path
from typing import Annotated

import typer

import calib
from calib_cli import terminal


def report(
    stats: Annotated[Path, typer.Argument(help="A dump.")],
    out: Annotated[Path, typer.Option("--out", "-o", help="The page to write.")] = Path("report.html"),
) -> None:
    """Write findings, a table and plots as one HTML page that works offline."""
    loaded = calib.load(stats)
    calib.report(loaded, out)
    terminal.say(f"Wrote {out}{', from random data' if loaded.dump.random else ''}")
