"""`calib record`."""

from pathlib import Path
from typing import Annotated, Any

import typer

import calib
from calib_cli import progress, terminal
from calib_cli.data_options import data_options
from calib_cli.groups import including
from calib_cli.long_run_options import long_run_options, telling_progress_saved
from calib_cli.run_options import runtime_options, state_options


@including(long_run_options, state_options, runtime_options, data_options)
def record(
    model: Annotated[Path, typer.Argument(help="An ONNX file, or the folder of a ONE package.")],
    data: Annotated[str | None, typer.Argument(help="A file or a folder of samples, or loader.py:function.")] = None,
    out: Annotated[Path, typer.Option("--out", "-o", help="The dump to write.")] = Path("stats.h5"),
    minmax_only: Annotated[bool, typer.Option("--minmax-only", help="Drop histograms and per-channel ranges.")] = False,
    workers: Annotated[int | None, typer.Option(min=1, help="Samples to run at once. [default: one a CPU]")] = None,
    **options: Any,
) -> None:
    """Run a model over data, and save every float tensor's statistics."""
    with telling_progress_saved(out, options["resume"]), progress.bar("Recording") as report:
        stats = calib.record(model, data, out=out, minmax_only=minmax_only, workers=workers, progress=report, **options)
    kind = "random samples" if stats.dump.random else "samples"
    terminal.say(f"Recorded {len(stats):,} tensors over {stats.samples:,} {kind} in {out}")
