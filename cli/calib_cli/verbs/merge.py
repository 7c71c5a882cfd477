"""`calib merge`."""

from pathlib import Path
from typing import Annotated

import typer

import calib
from calib_cli import progress, terminal
from calib_cli.output_options import Force


def merge(
    dumps: Annotated[list[Path], typer.Argument(help="Shards of one dataset, or dumps of different data.")],
    out: Annotated[Path, typer.Option("--out", "-o", help="The dump to write.")],
    force: Force = False,
) -> None:
    """Join dumps of one model, in any order."""
    with progress.bar("Merging") as report:
        stats = calib.merge(dumps, out, force=force, progress=report)
    kind = "random samples" if stats.dump.random else "samples"
    terminal.say(f"Merged {stats.samples:,} {kind} in {out}")
