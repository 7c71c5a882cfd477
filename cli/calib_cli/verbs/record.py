"""`calib record`."""

from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

import calib
from calib_cli import progress, terminal
from calib_cli.data_options import data_options
from calib_cli.findings import say_findings
from calib_cli.groups import including
from calib_cli.long_run_options import long_run_options, telling_progress_saved
from calib_cli.output_options import Force
from calib_cli.run_options import Only, runtime_options, state_options

if TYPE_CHECKING:
    from calib.core.dump import Dump

BRANCHES_NAMED = 10


@including(long_run_options, state_options, runtime_options, data_options)
def record(
    model: Annotated[
        Path, typer.Argument(help="An ONNX file, an onnxruntime-genai or Optimum folder, or a ONE package.")
    ],
    data: Annotated[str | None, typer.Argument(help="A file or a folder of samples, or loader.py:function.")] = None,
    out: Annotated[Path | None, typer.Option("--out", "-o", help="The dump to write. [default: stats.h5]")] = None,
    force: Force = False,
    minmax_only: Annotated[bool, typer.Option("--minmax-only", help="Drop histograms and channel statistics.")] = False,
    only: Only = None,
    workers: Annotated[int | None, typer.Option(min=1, help="Samples to run at once. [default: one a CPU]")] = None,
    **options: Any,
) -> None:
    """Run a model over data, and save every float tensor's statistics."""
    from calib.core.findings.finding import counted, listed

    options |= {"force": force, "only": only or None, "same_model": out is None}
    out = out or Path("stats.h5")
    with telling_progress_saved(out, options["resume"]), progress.bar("Recording") as report:
        stats = calib.record(model, data, out=out, minmax_only=minmax_only, workers=workers, progress=report, **options)
    kind = "random sample" if stats.dump.random else "sample"
    shard = f" (shard {options['shard']})" if options["shard"] else ""
    terminal.say(f"Recorded {counted(len(stats), 'tensor')} over {counted(stats.samples, kind)}{shard} in {out}")
    if stats.skipped:
        terminal.say(f"Skipped {counted(len(stats.skipped), 'tensor')}: `calib show --skipped` gives the reasons.")
    if untaken := _untaken(stats.dump):
        terminal.say(f"Never taken: {listed(untaken[:BRANCHES_NAMED], len(untaken))}.")
    say_findings(stats)


def _untaken(dump: "Dump") -> list[str]:
    """The branches and loop bodies that were reached, but never ran."""
    graphs = dump.catalog.subgraphs
    ran = {(graph.model, graph.subgraph) for graph, times in zip(graphs, dump.totals.executions, strict=True) if times}
    return [
        f"the {graph.role} of ops{[graph.model, graph.parent, graph.operation]}"
        for graph in graphs
        if (graph.model, graph.parent) in ran and (graph.model, graph.subgraph) not in ran
    ]
