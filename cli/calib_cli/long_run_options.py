"""The options of a long recording, and what it tells of its checkpoint."""

import logging
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Annotated, Any

import typer

from calib.core.errors import CalibError
from calib_cli import terminal


def long_run_options(
    resume: Annotated[bool, typer.Option("--resume", help="Go on from the checkpoint beside the output.")] = False,
    shard: Annotated[
        str | None, typer.Option(metavar="I/N", help="Record every Nth sample from the Ith, counting from 0.")
    ] = None,
    scheduler: Annotated[
        str | None, typer.Option(metavar="ADDRESS", help="Run the samples on this Dask scheduler's workers.")
    ] = None,
) -> dict[str, Any]:
    """How a run is continued or divided."""
    from calib.core.shards import SPELLING

    if shard is not None and not SPELLING.fullmatch(shard):
        raise typer.BadParameter(f"{shard!r} is not of the form I/N, such as 0/4", param_hint="--shard")
    # Dask logs a traceback when it loses its scheduler, beside the error that says so.
    logging.getLogger("distributed.client").disabled = True
    return {"resume": resume, "shard": shard, "scheduler": scheduler}


@contextmanager
def telling_progress_saved(out: Path, resume: bool) -> Iterator[None]:
    """Warn of a checkpoint that is about to be replaced, and say what was saved if the block fails."""
    from calib.io.checkpoint import Checkpoint

    if not resume and out.name and Checkpoint(out).exists():
        terminal.note(f"note: {out} has a checkpoint, which --resume would go on from; starting again")
    try:
        yield
    except CalibError as error:
        raise CalibError("\n".join([str(error), *getattr(error, "__notes__", ())])) from error
    except (KeyboardInterrupt, SystemExit) as stop:
        terminal.note("Stopped.", *getattr(stop, "__notes__", ()))
        raise
