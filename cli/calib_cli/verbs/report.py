"""`calib report`."""

from pathlib import Path
from typing import Annotated

import typer

import calib
from calib_cli.output_options import Force, say_written


def report(
    stats: Annotated[Path, typer.Argument(help="A dump.")],
    out: Annotated[Path, typer.Option("--out", "-o", help="The page to write, or - for standard output.")] = Path(
        "report.html"
    ),
    force: Force = False,
) -> None:
    """Write findings, a table and plots as one HTML page that works offline."""
    loaded = calib.load(stats)
    calib.report(loaded, out, force=force)
    say_written(out, f"Wrote {out}{', from random data' if loaded.dump.random else ''}")
