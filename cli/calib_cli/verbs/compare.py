"""`calib compare`."""

from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

import calib
from calib_cli import progress, terminal
from calib_cli.data_options import data_options
from calib_cli.groups import including
from calib_cli.output_options import Force, Report
from calib_cli.run_options import runtime_options, state_options

if TYPE_CHECKING:
    from calib.comparison.result import Comparison

_WORST_SHOWN = 5


@including(state_options, runtime_options, data_options)
def compare(
    model: Annotated[Path, typer.Argument(help="The float model, or its folder.")],
    quantized: Annotated[Path, typer.Argument(help="Its quantized form, from any quantizer.")],
    data: Annotated[str | None, typer.Argument(help="Samples, best apart from those that calibrated it.")] = None,
    output: Annotated[
        list[str] | None, typer.Option(metavar="PATTERN", help="Judge only these outputs. Repeatable.")
    ] = None,
    min_sqnr: Annotated[float | None, typer.Option(metavar="DB", help="Exit with status 1 under this SQNR.")] = None,
    max_drop: Annotated[
        float | None, typer.Option(metavar="POINTS", help="Exit with status 1 if accuracy falls by more.")
    ] = None,
    top: Annotated[int, typer.Option(min=0, metavar="N", help="How many tensors to blame. 0 is fastest.")] = 10,
    threads: Annotated[int | None, typer.Option(min=1, metavar="N", help="For each model. [default: all]")] = None,
    as_json: Annotated[bool, typer.Option("--json", help="Print JSON, with every tensor.")] = False,
    report: Report = None,
    force: Force = False,
    **options: Any,
) -> None:
    """Measure a quantized model against the float one, and show where accuracy went."""
    options |= {"output": output or (), "min_sqnr": min_sqnr, "max_drop": max_drop, "top": top, "threads": threads}
    with progress.bar("Comparing") as advance:
        result = calib.compare(model, quantized, data, report=report, force=force, progress=advance, **options)
    if as_json:
        terminal.say_json(result.as_json())
    else:
        _say_verdict(result)
        _say_costs(result)
        _say_blame(result, top)
    if result.failures:
        terminal.note(*(f"failed: {failure}" for failure in result.failures))
        raise typer.Exit(1)


def _say_verdict(result: "Comparison") -> None:
    samples = f"{result.samples:,} {'random ' * result.random}sample{'s' * (result.samples != 1)}"
    terminal.say(f"Compared on {samples}{', as a smoke test' * result.random}.", *result.notes, "")
    if result.broken:
        terminal.say(f"The quantized model is broken. {result.broken}")
    terminal.say(*result.scorecard.lines())
    if result.samples > 1 and result.worst:
        terminal.say("")
        rows = [(sample.name, round(sample.sqnr, 1)) for sample in result.worst[:_WORST_SHOWN]]
        terminal.say_table(("worst samples", "SQNR dB"), rows, "worst samples")


def _say_costs(result: "Comparison") -> None:
    headers = ["model", "size MB"]
    rows: list[tuple[terminal.Cell, ...]] = []
    threads = f"on {result.threads} thread{'s' * (result.threads > 1)}"
    if prompt := result.reference.prompt:
        headers += [f"prefill of {prompt} tokens, ms", f"per token, ms {threads}"]
    else:
        headers.append(f"latency ms {threads}")
    for name, cost in (("float", result.reference), ("quantized", result.quantized)):
        times = (cost.prefill or 0, cost.per_token or 0) if prompt else (cost.latency,)
        rows.append((name, round(cost.size / 1e6, 3), *(float(f"{time * 1e3:.3g}") for time in times)))
    terminal.say("")
    terminal.say_table(headers, rows)


def _say_blame(result: "Comparison", top: int) -> None:
    # Layers that were measured together share their figures, so they share a row.
    sites = {tensor.position: tensor for tensor in reversed(result.tensors) if tensor.measured}
    if not (listed := [tensor for tensor in result.tensors if sites.get(tensor.position) is tensor][:top]):
        return
    samples = f"{result.blame_samples} sample{'s' * (result.blame_samples > 1)}"
    terminal.say("", f"What harms the outputs most, by their SQNR in dB on {samples}, on the CPU:")
    rows = [
        (
            t.name,
            t.operator,
            f"{1 + len(t.together)} layers" if t.together else t.cause,
            round(t.sqnr, 1),
            None if t.without is None else round(t.without, 1),
        )
        for t in listed
    ]
    terminal.say_table(("name", "operator", "cause", "only this quantized", "this and those above in float"), rows)
    terminal.say(
        *(f"The row of {t.name} also stands for {', '.join(t.together)}." for t in listed if t.together),
        "In `calib quantize`, give a layer to --exclude, and an activation to --override NAME=uint16 or float.",
    )
