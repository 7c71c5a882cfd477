"""What the verbs that write share."""

from pathlib import Path
from typing import Annotated

import typer

from calib_cli import terminal

Force = Annotated[
    bool, typer.Option("--force", help="Replace whatever is at the output, unless this command reads it.")
]


def _apart_from_the_summary(path: Path | None) -> Path | None:
    if str(path) in ("-", "/dev/stdout"):
        raise typer.BadParameter("the summary goes to standard output, so give a file")
    return path


Report = Annotated[
    Path | None,
    typer.Option(metavar="FILE", callback=_apart_from_the_summary, help="Also write the result as an HTML page."),
]


def say_written(out: Path | None, *lines: str) -> None:
    """Print a summary, apart from the output itself if that went to a stream."""
    from calib.io import outputs

    (terminal.note if out and outputs.is_stream(out) else terminal.say)(*lines)
