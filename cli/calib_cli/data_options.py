"""The options of every verb that reads data."""

from pathlib import Path
from typing import Annotated, Any

import typer

from calib.core.errors import CalibError
from calib_cli.run_options import pairs


def _parses(option: typer.CallbackParam, value: Any) -> Any:
    """Check a value now, so that one that does not parse ends the command as any wrong argument does."""
    if value is not None:
        from calib.io.readers.options import parse_value

        try:
            parse_value(option.name or "", value)
        except CalibError as error:
            raise typer.BadParameter(str(error)) from error
    return value


def _value(metavar: str, help: str) -> Any:
    return typer.Option(metavar=metavar, help=help, callback=_parses)


def data_options(
    limit: Annotated[int | None, _value("N", "Use only N rows, files or lines.")] = None,
    shuffle: Annotated[bool, typer.Option("--shuffle", help="Shuffle the data, before any --limit.")] = False,
    seed: Annotated[int | None, _value("N", "For --shuffle and --random. [default: 0]")] = None,
    batch_size: Annotated[int | None, _value("N", "Run N rows, files or lines as one sample.")] = None,
    random: Annotated[int | None, _value("N", "In place of DATA, make up N samples for a smoke test.")] = None,
    pattern: Annotated[str | None, _value("GLOB", "Read only such files of a folder, as in '*.jpg'.")] = None,
    rename: Annotated[
        list[str] | None, typer.Option(metavar="ARRAY=INPUT", help="Feed an array of another name. Repeatable.")
    ] = None,
    cast: Annotated[bool, typer.Option("--cast", help="Round and clip values that an input cannot hold.")] = False,
    preprocessor: Annotated[
        Path | None, _value("FILE", "Images, sound: Hugging Face's or timm's settings, or their folder.")
    ] = None,
    resize: Annotated[str | None, _value("SIZE", "Images: HEIGHTxWIDTH, the shorter side (256), or long:960.")] = None,
    multiple_of: Annotated[int | None, _value("N", "Images: round the sides to multiples of N.")] = None,
    crop: Annotated[str | None, _value("SIZE", "Images: keep the centre, as 224 or HEIGHTxWIDTH.")] = None,
    letterbox: Annotated[bool, typer.Option("--letterbox", help="Images: keep the aspect, and pad with grey.")] = False,
    interpolation: Annotated[str | None, _value("NAME", "Images: such as bicubic. [default: bilinear]")] = None,
    bit_depth: Annotated[int | None, _value("N", "Images: how many bits 16-bit files use, such as 12.")] = None,
    scale: Annotated[str | None, _value("NUMBER", "Pixels: first multiply by this, such as 1/255.")] = None,
    mean: Annotated[str | None, _value("R,G,B", "Pixels: then subtract this.")] = None,
    std: Annotated[str | None, _value("R,G,B", "Pixels: then divide by this.")] = None,
    bgr: Annotated[bool, typer.Option("--bgr", help="Pixels: swap red and blue, before --mean and --std.")] = False,
    layout: Annotated[
        str | None, _value("nchw|nhwc", "Pixels: the order of the axes in arrays, or the model's.")
    ] = None,
    tokenizer: Annotated[Path | None, _value("FILE", "Text: a tokenizer.json, a vocab.txt or their folder.")] = None,
    field: Annotated[
        str | None, _value("NAME", "The field or column with the text, or the columns of numbers: A,B,C.")
    ] = None,
    max_length: Annotated[int | None, _value("N", "Text: truncate to N tokens. [default: the model's limit]")] = None,
    window: Annotated[int | None, _value("N", "Cut text into windows of N tokens, or sound into N samples.")] = None,
    sample_rate: Annotated[int | None, _value("HZ", "Sound: the model's rate, to which files are resampled.")] = None,
    overlap: Annotated[int | None, _value("N", "Sound: start a window with N samples of the one before.")] = None,
    standardize: Annotated[
        bool, typer.Option("--standardize", help="Sound: give each clip mean 0, variance 1.")
    ] = False,
    labels: Annotated[str | None, _value("NAME", "The array, column or field with the truth, or a .npy file.")] = None,
    classes: Annotated[
        Path | None, _value("FILE", "The model's classes, one a line, for labels that are names.")
    ] = None,
) -> dict[str, Any]:
    """How DATA is read. Only the options that were given are passed on."""
    values = locals() | {"rename": pairs("--rename", rename) or None}
    return {name: value for name, value in values.items() if value is not None and value is not False}
