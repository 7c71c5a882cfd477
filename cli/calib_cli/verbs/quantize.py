"""`calib quantize`."""

from contextlib import nullcontext
from pathlib import Path
from typing import Annotated, Any

import typer

import calib
from calib_cli import progress, terminal
from calib_cli.data_options import data_options
from calib_cli.groups import including
from calib_cli.run_options import runtime_options, state_options


def _choices(
    target: Annotated[
        str, typer.Option(metavar="NAME", help="cpu (this one), x86-vnni, x86 (without VNNI), arm or tensorrt.")
    ] = "cpu",
    activations: Annotated[
        str | None, typer.Option(metavar="TYPE", help="uint8, int8, int16 or uint16. [default: the target's]")
    ] = None,
    symmetric: Annotated[bool, typer.Option("--symmetric", help="Centre activations' ranges on zero.")] = False,
    method: Annotated[
        str | None,
        typer.Option(
            metavar="NAME", help="A range method, as for export. [default: mse around convolutions, else minmax]"
        ),
    ] = None,
    percentile: Annotated[float | None, typer.Option(metavar="P", help="For the percentile methods.")] = None,
    include: Annotated[
        list[str] | None,
        typer.Option(metavar="PATTERN", help="Quantize only these: by name, operator, output or weights. Repeatable."),
    ] = None,
    exclude: Annotated[
        list[str] | None, typer.Option(metavar="PATTERN", help="Leave these layers in float. Repeatable.")
    ] = None,
    smooth: Annotated[bool, typer.Option(help="Move wide channels' scale into the weights.")] = True,
) -> dict[str, Any]:
    formats = {"target": target, "activations": activations, "symmetric": symmetric or None}
    layers = {"include": include or (), "exclude": exclude or (), "smooth": smooth}
    return {**formats, **layers, "method": method, "percentile": percentile}


@including(_choices, state_options, runtime_options, data_options)
def quantize(
    model: Annotated[Path, typer.Argument(help="The float model.")],
    stats: Annotated[Path, typer.Argument(help="Its dump.")],
    out: Annotated[Path, typer.Option("--out", "-o", help="The model to write.")],
    data: Annotated[
        str | None, typer.Option("--data", metavar="DATA", help="Samples on which to search for a more accurate model.")
    ] = None,
    min_sqnr: Annotated[
        float | None, typer.Option(metavar="DB", help="Leave as few layers in float as give this SQNR on --data.")
    ] = None,
    **options: Any,
) -> None:
    """Write an INT8 model from a dump."""
    with progress.bar("Trying candidates") if data else nullcontext() as report:
        result = calib.quantize(model, stats, out, data=data, min_sqnr=min_sqnr, progress=report, **options)
    terminal.say(*result.lines())
