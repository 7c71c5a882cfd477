"""All printing. Names from models and files pass through here, so none can steer the terminal."""

import json
import shutil
import sys
from collections.abc import Sequence

import typer

Cell = str | int | float | None


def printable(text: str) -> str:
    """Spell out control characters."""
    return text if text.isprintable() else "".join(c if c.isprintable() else repr(c)[1:-1] for c in text)


def say(*lines: str) -> None:
    """Print results."""
    typer.echo("\n".join(map(printable, lines)))


def note(*lines: str) -> None:
    """Print warnings and errors, apart from results."""
    typer.echo("\n".join(map(printable, lines)), err=True)


def say_json(value: object) -> None:
    """Print strict JSON, in which there is no NaN or Inf."""
    typer.echo(json.dumps(value, indent=1, allow_nan=False))


def say_table(headers: Sequence[str], rows: Sequence[Sequence[Cell]], shorten: str = "name") -> None:
    """Print columns, numbers to the right. Only a terminal that is too narrow shortens the column `shorten`."""
    columns = []
    for position, header in enumerate(headers):
        values = [row[position] for row in rows]
        cells = [header, *map(_text, values)]
        width = max(map(len, cells))
        numeric = not any(isinstance(value, str) for value in values)
        columns.append([cell.rjust(width) if numeric else cell.ljust(width) for cell in cells])
    excess = sum(len(column[0]) + 2 for column in columns) - 2 - shutil.get_terminal_size().columns
    if excess > 0 and shorten in headers and sys.stdout.isatty():
        position = headers.index(shorten)
        width = min(len(columns[position][0]), max(len(columns[position][0]) - excess, 24))
        columns[position] = [_tail(cell.rstrip(), width) for cell in columns[position]]
    say(*("  ".join(line).rstrip() for line in zip(*columns, strict=True)))


def _text(value: Cell) -> str:
    if value is None:
        return "-"
    if isinstance(value, str):
        return printable(value)
    return f"{value:,}" if isinstance(value, int) else f"{value:.5g}"


def _tail(text: str, width: int) -> str:
    # Exporters put what tells names apart at the end.
    return text.ljust(width) if len(text) <= width else "…" + text[1 - width :]
