"""`calib quantize`."""

from pathlib import Path
from typing import Annotated, Any

import typer

import calib
from calib_cli import progress, terminal
from calib_cli.data_options import data_options
from calib_cli.groups import including
from calib_cli.output_options import Force, Report
from calib_cli.run_options import runtime_options, state_options


def _formats(
    target: Annotated[
        str,
        typer.Option(
            metavar="NAME", help="cpu (this one), x86-vnni, x86 (no VNNI), arm, tensorrt, openvino, qnn or npu."
        ),
    ] = "cpu",
    weights: Annotated[
        str, typer.Option(metavar="TYPE", help="int8, or int4 in blocks, as language models are shipped.")
    ] = "int8",
    block_size: Annotated[
        int | None, typer.Option(metavar="N", help="How many 4-bit weights share a scale. [default: 32]")
    ] = None,
    activations: Annotated[
        str | None,
        typer.Option(
            metavar="TYPE",
            help="uint8, int8, int16 or uint16 wherever that is safe; dynamic; or float. [default: the target decides]",
        ),
    ] = None,
    symmetric: Annotated[bool, typer.Option("--symmetric", help="Round activations to int8, centred on zero.")] = False,
    method: Annotated[
        str | None,
        typer.Option(metavar="NAME", help="A range method, as for export. [default: the least harm to the outputs]"),
    ] = None,
    percentile: Annotated[float | None, typer.Option(metavar="P", help="For the percentile methods.")] = None,
) -> dict[str, Any]:
    formats: dict[str, Any] = {"target": target, "activations": activations, "symmetric": symmetric or None}
    formats |= {"weights": weights, "block_size": block_size}
    return {**formats, "method": method, "percentile": percentile}


def _npus(
    shape: Annotated[
        list[str] | None,
        typer.Option(
            metavar="INPUT=1,3,224,224", help="Fix an input's shape. Repeatable. [default: for an NPU, the samples']"
        ),
    ] = None,
    integer_io: Annotated[
        bool, typer.Option("--integer-io", help="Make an NPU's inputs and outputs integers.")
    ] = False,
    per_tensor: Annotated[
        bool, typer.Option("--per-tensor", help="For an NPU, one scale for a layer's weights.")
    ] = False,
    save_plan: Annotated[
        Path | None, typer.Option(metavar="FILE", help="Also save the smoothed float model, with AIMET encodings.")
    ] = None,
    aimet_version: Annotated[
        str | None, typer.Option(metavar="VERSION", help="Of those: 0.6.1, 1.0.0 or 2.0.0. [default: 1.0.0]")
    ] = None,
) -> dict[str, Any]:
    shapes = {name: sizes for name, _, sizes in (text.rpartition("=") for text in shape or ())}
    if "" in shapes:
        raise typer.BadParameter(f"{shapes['']!r} is not of the form INPUT=1,3,224,224", param_hint="--shape")
    formats = {"shape": shapes, "integer_io": integer_io, "per_tensor": per_tensor}
    return {**formats, "save_plan": save_plan, "aimet_version": aimet_version}


def _choices(
    include: Annotated[
        list[str] | None,
        typer.Option(metavar="PATTERN", help="Quantize only these: by name, operator, output or weights. Repeatable."),
    ] = None,
    exclude: Annotated[
        list[str] | None, typer.Option(metavar="PATTERN", help="Leave these layers in float. Repeatable.")
    ] = None,
    override: Annotated[
        list[str] | None,
        typer.Option(
            metavar="PATTERN=TYPE|LOW,HIGH", help="Give tensors a type, dynamic, float or a range. Repeatable."
        ),
    ] = None,
    smooth: Annotated[bool, typer.Option(help="Move wide channels' scale into the weights.")] = True,
    skip: Annotated[
        list[str] | None, typer.Option(metavar="PASS", help="Leave out a pass, such as bias_correction. Repeatable.")
    ] = None,
) -> dict[str, Any]:
    # A tensor's name may hold "=", and a value never does.
    overrides = {pattern: value for pattern, _, value in (text.rpartition("=") for text in override or ())}
    if "" in overrides:
        raise typer.BadParameter(f"{overrides['']!r} is not of the form PATTERN=VALUE", param_hint="--override")
    layers = {"include": include or (), "exclude": exclude or (), "overrides": overrides}
    return {**layers, "smooth": smooth, "skip": skip or ()}


def _goals(
    data: Annotated[
        str | None, typer.Option("--data", metavar="DATA", help="With a dump: samples to search and measure on.")
    ] = None,
    search: Annotated[
        bool, typer.Option("--search", help="Fit the weights to the data too: slower, and often more accurate.")
    ] = False,
    min_sqnr: Annotated[
        float | None, typer.Option(metavar="DB", help="Leave as little in float as gives this SQNR.")
    ] = None,
    max_drop: Annotated[
        float | None, typer.Option(metavar="POINTS", help="Likewise, to lose at most this much accuracy on labels.")
    ] = None,
) -> dict[str, Any]:
    return {"data": data, "search": search, "min_sqnr": min_sqnr, "max_drop": max_drop}


@including(_goals, _formats, _npus, _choices, state_options, runtime_options, data_options)
def quantize(
    model: Annotated[Path, typer.Argument(help="The float model, or an onnxruntime-genai or Optimum folder.")],
    out: Annotated[Path, typer.Option("--out", "-o", help="The model to write, or the folder.")],
    stats: Annotated[
        str | None, typer.Argument(metavar="DATA", help="Samples, as for record; or the model's dump.")
    ] = None,
    which: Annotated[
        str | None,
        typer.Option("--model", metavar="M", help="In a pipeline's dump or a folder, the model's position or name."),
    ] = None,
    save_stats: Annotated[Path | None, typer.Option(metavar="FILE", help="Also save the dump of DATA.")] = None,
    workers: Annotated[int | None, typer.Option(min=1, metavar="N", help="Samples to record at once.")] = None,
    as_json: Annotated[bool, typer.Option("--json", help="Print JSON, with every decision and its reason.")] = False,
    report: Report = None,
    force: Force = False,
    **options: Any,
) -> None:
    """Write a quantized model, from data or from a dump, and say how good it is."""
    options |= {"which": which, "save_stats": save_stats, "workers": workers, "report": report, "force": force}
    with progress.stages() as status:
        result = calib.quantize(model, stats, out, status=status, **options)
    if as_json:
        terminal.say_json(result.as_json())
    else:
        terminal.say(*result.lines())
