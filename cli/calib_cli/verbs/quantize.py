"""`calib quantize`."""

from pathlib import Path
from typing import Annotated, Any

import typer

import calib
from calib_cli import terminal
from calib_cli.data_options import data_options
from calib_cli.groups import including
from calib_cli.run_options import state_options


@including(state_options, data_options)
def quantize(
    model: Annotated[Path, typer.Argument(help="The float model.")],
    stats: Annotated[Path, typer.Argument(help="Its dump.")],
    out: Annotated[Path, typer.Option("--out", "-o", help="The model to write.")],
    **options: Any,
) -> None:
    """Write an INT8 model from a dump."""
    terminal.say(*calib.quantize(model, stats, out, **options).lines())
