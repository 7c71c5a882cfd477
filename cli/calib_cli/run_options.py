"""The options of every verb that runs a model."""

import json
from pathlib import Path
from typing import Annotated, Any

import typer

Only = Annotated[
    list[str] | None,
    typer.Option(metavar="PATTERN", help="Record just these tensors: a name, a glob or an operator. Repeatable."),
]


def runtime_options(
    provider: Annotated[
        list[str] | None,
        typer.Option(
            metavar="NAME[:KEY=VALUE,...]",
            help="An ONNX Runtime provider and its options, such as qnn or cuda:device_id=1. Repeatable.",
        ),
    ] = None,
    custom_ops: Annotated[
        list[Path] | None, typer.Option(metavar="LIBRARY", help="A library of custom operators. Repeatable.")
    ] = None,
    memory: Annotated[
        str | None, typer.Option(metavar="SIZE", help="The budget for activations, such as 512M. [default: 2G]")
    ] = None,
) -> dict[str, Any]:
    """Where and within what a model runs."""
    return {"providers": provider, "custom_ops": custom_ops or (), "memory": memory}


def state_options(
    carry: Annotated[
        list[str] | None,
        typer.Option(
            metavar="OUTPUT=INPUT",
            help="Feed an output to the next sample, as in 'present.*=past.*'. Repeatable.",
        ),
    ] = None,
    fixed: Annotated[
        list[str] | None,
        typer.Option(
            "--set",
            metavar="INPUT=VALUE",
            help="Fix or start inputs (* matches any text): a number, a JSON list or a .npy file. Repeatable.",
        ),
    ] = None,
) -> dict[str, Any]:
    """The inputs that do not come from the data."""
    return {"carry": pairs("--carry", carry), "set": {k: _value(v) for k, v in pairs("--set", fixed).items()}}


def pairs(flag: str, texts: list[str] | None) -> dict[str, str]:
    """Split each NAME=VALUE."""
    found: dict[str, str] = {}
    for text in texts or ():
        name, equals, value = text.partition("=")
        if not name or not equals:
            raise typer.BadParameter(f"{text!r} is not of the form NAME=VALUE", param_hint=flag)
        if name in found:
            raise typer.BadParameter(f"{name!r} is given twice", param_hint=flag)
        found[name] = value
    return found


def _value(text: str) -> Any:
    if text.lower().endswith(".npy"):
        return Path(text)
    for read in (int, float, lambda text: json.loads(text.lower() if text.isalpha() else text)):
        try:
            return read(text)
        except (ValueError, RecursionError):
            continue
    return text
