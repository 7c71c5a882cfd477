"""Show how a long command is getting on."""

import sys
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING

from calib_cli import terminal

if TYPE_CHECKING:
    from rich.progress import Progress

    from calib.quant.search.progress import Status

LINE_SECONDS = 10.0
"""How often a line is written where there is no terminal to draw on."""


@contextmanager
def bar(title: str) -> Iterator[Callable[[int, int | None], None] | None]:
    """Give a function that takes how much is done and the total, if known; or None where nobody is watching."""
    if not sys.stderr.isatty():
        yield None
        return
    with _display() as progress:
        task = progress.add_task(title, total=None)
        yield lambda done, total: progress.update(task, completed=done, total=total)


@contextmanager
def stages() -> Iterator[Callable[["Status"], None]]:
    """Give a function that shows each stage with its best score: as a bar, or in a line now and then when piped."""
    if not sys.stderr.isatty():
        yield _lines()
        return
    with _display() as progress:
        task, stage = progress.add_task("Starting", total=None), ""

        def show(status: "Status") -> None:
            nonlocal task, stage
            if status.stage != stage:  # A task that has had a total cannot lose it.
                progress.remove_task(task)
                task, stage = progress.add_task("", total=None), status.stage
            progress.update(task, description=_title(status), completed=status.done, total=status.total)

        yield show


def _display() -> "Progress":
    from rich.console import Console
    from rich.progress import Progress, TaskProgressColumn

    count = TaskProgressColumn("{task.completed:,}/{task.total:,}", "{task.completed:,}")
    description, drawn, _, remaining = Progress.get_default_columns()
    console = Console(stderr=True)
    return Progress(description, drawn, count, remaining, console=console, transient=True, refresh_per_second=4)


def _lines() -> Callable[["Status"], None]:
    last = time.monotonic()

    def show(status: "Status") -> None:
        nonlocal last
        if time.monotonic() - last >= LINE_SECONDS:
            last = time.monotonic()
            count = (
                f": {status.done:,} of {status.total:,}" if status.total else f": {status.done:,}" * bool(status.done)
            )
            terminal.note(_title(status) + count)

    return show


def _title(status: "Status") -> str:
    return f"{status.stage} (best so far {status.best})" if status.best else status.stage
