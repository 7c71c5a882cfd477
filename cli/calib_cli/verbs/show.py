"""`calib show`."""

from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, Literal

import typer

import calib
from calib_cli import terminal
from calib_cli.findings import say_findings
from calib_cli.groups import including
from calib_cli.range_options import range_options

if TYPE_CHECKING:
    from calib.core.overview import Record

Order = Literal["name", "operator", "min", "max", "range", "count", "nan", "inf", "sqnr", "harm"]

_ALWAYS = {"key": "key", "name": "name", "operator": "operator", "min": "min", "max": "max"}
_WHERE_ANY = {"sqnr": "SQNR dB", "harm": "harm %", "nan_count": "NaN", "inf_count": "Inf"}


@including(range_options)
def show(
    stats: Annotated[Path, typer.Argument(help="A dump.")],
    pattern: Annotated[
        str, typer.Argument(help="Part of a name, a glob such as '*relu_?', an operator or a key.")
    ] = "",
    sort: Annotated[Order | None, typer.Option(help="The most extreme come first. [default: graph order]")] = None,
    reverse: Annotated[bool, typer.Option("--reverse", help="Turn the order around.")] = False,
    top: Annotated[int, typer.Option(min=0, metavar="N", show_default=False, help="List only the first N.")] = 0,
    skipped: Annotated[bool, typer.Option("--skipped", help="List the tensors not recorded, with reasons.")] = False,
    as_json: Annotated[bool, typer.Option("--json", help="Print JSON.")] = False,
    **options: Any,
) -> None:
    """List a dump's tensors, then what will hurt when quantizing. --method adds the ranges that it chooses."""
    from calib.core import overview

    loaded = calib.load(stats)
    dump = loaded.dump
    absent = [
        {"key": str(info.key), "name": info.name, "operator": info.operator, "reason": info.skipped}
        for info in loaded.skipped
        if overview.matches(info, pattern)
    ][: top if skipped and top else None]
    table = [] if skipped else overview.select(dump, loaded.estimates, pattern, sort, reverse, top, **options)
    if pattern and not (table or absent):
        raise calib.CalibError(f"no {'skipped ' * skipped}tensor's name, operator or key matches {pattern!r}")
    if as_json:
        findings = [finding.to_json() for finding in loaded.findings()]
        terminal.say_json(overview.heading(dump) | {"findings": findings, "tensors": table, "skipped": absent})
        return
    terminal.say(*overview.describe(dump), "")
    if table:
        _say_tensors(table, sort)
    elif absent:
        terminal.say_table(["key", "name", "operator", "why it was skipped"], [list(each.values()) for each in absent])
    else:
        terminal.say("No tensor was skipped." if skipped else "No tensor was recorded.")
    if not (pattern or skipped):
        say_findings(loaded)


def _say_tensors(table: list["Record"], sort: str | None) -> None:
    from calib.core.overview import percent

    columns = _ALWAYS | {column: column for column in ("low", "high") if column in table[0]}
    columns |= {"count": "count"} if sort == "count" else {}
    columns |= {column: header for column, header in _WHERE_ANY.items() if any(record[column] for record in table)}
    table = [record | {"harm": percent(record["harm"])} for record in table]
    terminal.say_table(list(columns.values()), [[record[column] for column in columns] for record in table])
