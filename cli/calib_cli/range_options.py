"""The options of every verb that chooses ranges."""

from typing import Annotated, Any

import typer


def range_options(
    method: Annotated[
        str | None,
        typer.Option(
            metavar="NAME",
            help="How ranges are chosen: minmax, percentile, entropy, mse, mean, sample-percentile or moving-average.",
        ),
    ] = None,
    percentile: Annotated[
        str | None,
        typer.Option(metavar="P|LOW,HIGH", help="For percentile [default: 99.99] and sample-percentile [default: 99]."),
    ] = None,
    average_batch: Annotated[int | None, typer.Option(metavar="N", help="For moving-average. [default: 16]")] = None,
    average_constant: Annotated[
        float | None, typer.Option(metavar="C", help="For moving-average. [default: 0.1]")
    ] = None,
    bits: Annotated[int | None, typer.Option(metavar="N", help="The width of the integers. [default: 8]")] = None,
    symmetric: Annotated[bool, typer.Option("--symmetric", help="Centre each range on zero.")] = False,
    power_of_two: Annotated[bool, typer.Option("--power-of-two", help="Make each scale a power of two.")] = False,
    override: Annotated[
        list[str] | None,
        typer.Option(
            metavar="PATTERN=CHOICE",
            help="For a name pattern or an operator: a method, METHOD:PERCENTILE or LOW,HIGH. Repeatable.",
        ),
    ] = None,
) -> dict[str, Any]:
    """The keywords of `Stats.ranges` that the user gave, and no others."""
    options = {
        "method": method,
        "percentile": None if percentile is None else _numbers(percentile, "--percentile"),
        "average_batch": average_batch,
        "average_constant": average_constant,
        "bits": bits,
        "symmetric": symmetric or None,
        "power_of_two": power_of_two or None,
        "overrides": dict(map(_override, override)) if override else None,
    }
    return {name: value for name, value in options.items() if value is not None}


def _override(text: str) -> tuple[str, Any]:
    pattern, _, choice = text.rpartition("=")
    if not pattern or not choice:
        raise typer.BadParameter(f"{text!r} is not of the form PATTERN=CHOICE", param_hint="--override")
    method, colon, percentile = choice.partition(":")
    if colon:
        return pattern, {"method": method, "percentile": _numbers(percentile, "--override")}
    return pattern, _numbers(choice, "--override") if "," in choice else method


def _numbers(text: str, flag: str) -> float | tuple[float, ...]:
    try:
        numbers = tuple(map(float, text.split(",")))
    except ValueError:
        raise typer.BadParameter(f"{text!r} is not a number or a pair of numbers", param_hint=flag) from None
    return numbers[0] if len(numbers) == 1 else numbers
