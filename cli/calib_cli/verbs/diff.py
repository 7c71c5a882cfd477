"""`calib diff`."""

from pathlib import Path
from typing import Annotated, Any

import typer

import calib
from calib_cli import terminal
from calib_cli.groups import including
from calib_cli.range_options import range_options


def _share(text: str) -> float:
    try:
        share = float(text.removesuffix("%")) / (100 if text.endswith("%") else 1)
    except ValueError:
        share = -1
    if not 0 <= share < 1:
        raise typer.BadParameter(f"{text!r} is not a share from 0 to under 1, such as 0.01 or 1%")
    return share


@including(range_options)
def diff(
    a: Annotated[Path, typer.Argument(help="The dump whose ranges are in use.")],
    b: Annotated[Path, typer.Argument(help="A dump of other data, or of another version of the model.")],
    top: Annotated[int, typer.Option(min=0, metavar="N", help="How many tensors the table lists; 0 for all.")] = 20,
    as_json: Annotated[bool, typer.Option("--json", help="Print JSON, with every tensor.")] = False,
    fail_above: Annotated[
        float | None,
        typer.Option(
            parser=_share, metavar="SHARE", help="Exit with 1 if more of any tensor is clipped, such as 0.01 or 1%."
        ),
    ] = None,
    **options: Any,
) -> None:
    """Show how ranges and distributions moved from A to B, and how much of B the ranges of A would clip."""
    from calib.api.diff import HEADERS

    found = calib.diff(a, b, **options)
    if fail_above is not None and found.clipped is None:
        raise calib.CalibError(f"--fail-above needs histograms, and {b} has none: record it without --minmax-only")
    if as_json:
        tensors = [c._asdict() | {"a_key": str(c.a_key), "b_key": str(c.b_key)} for c in found.tensors]
        terminal.say_json({"clipped": found.clipped, **vars(found), "tensors": tensors})
    else:
        rows = found.rows()
        terminal.say_table(HEADERS, rows[: top or None])
        more = [f"and {len(rows) - top:,} more: --top 0 lists all"] if 0 < top < len(rows) else []
        terminal.say(*more, "", *found.describe())
    if fail_above is not None and found.clipped and found.clipped > fail_above:
        name, share = found.tensors[0].name, 100 * found.clipped
        terminal.note(f"failed: {share:.3g}% of {name} would be clipped, which is above {100 * fail_above:g}%")
        raise typer.Exit(1)
