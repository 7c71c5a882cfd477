"""`calib export`."""

import warnings
from pathlib import Path
from typing import Annotated, Any

import typer

import calib
from calib_cli import terminal
from calib_cli.groups import including
from calib_cli.output_options import Force, say_written
from calib_cli.range_options import range_options


@including(range_options)
def export(
    stats: Annotated[Path, typer.Argument(help="A dump, or one of ONE's min/max files.")],
    to: Annotated[str, typer.Option(metavar="FORMAT", help="ort, tensorrt, aimet, quark, one or csv.")],
    out: Annotated[Path, typer.Option("--out", "-o", help="The file to write, or - for standard output.")],
    model: Annotated[
        str | None, typer.Option(metavar="N|NAME", help="One model of a pipeline, by its position or its file's name.")
    ] = None,
    for_model: Annotated[
        Path | None,
        typer.Option("--for", metavar="MODEL", help="Check this ONNX file against the dump, and write its names."),
    ] = None,
    custom_ops: Annotated[
        list[Path] | None, typer.Option(metavar="LIBRARY", help="Custom operators that --for needs. Repeatable.")
    ] = None,
    aimet_version: Annotated[
        str | None, typer.Option(metavar="VERSION", help="0.6.1, 1.0.0 or 2.0.0. [default: 1.0.0]")
    ] = None,
    tensorrt_version: Annotated[
        str | None, typer.Option(metavar="VERSION", help="The TensorRT that will read it, as 10.3.0. [default: 8.2.5]")
    ] = None,
    force: Force = False,
    **options: Any,
) -> None:
    """Write ranges in the format of another quantizer."""
    options |= {"model": model, "for_model": for_model, "custom_ops": custom_ops or (), "force": force}
    options |= {"aimet_version": aimet_version, "tensorrt_version": tensorrt_version}
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always", UserWarning)
        exported = calib.export(stats, to, out, **options)
    for warning in caught:
        terminal.note(f"warning: {warning.message}")
    say_written(out, f"Exported {len(exported.written):,} tensors to {out}")
