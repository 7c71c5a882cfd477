"""`calib compare`."""

import math
from pathlib import Path
from typing import Annotated, Any

import typer

import calib
from calib_cli import progress, terminal
from calib_cli.data_options import data_options
from calib_cli.groups import including
from calib_cli.run_options import runtime_options, state_options


@including(state_options, runtime_options, data_options)
def compare(
    model: Annotated[Path, typer.Argument(help="The float model.")],
    quantized: Annotated[Path, typer.Argument(help="Its quantized form, from any quantizer.")],
    data: Annotated[str | None, typer.Argument(help="Samples, best apart from those that calibrated it.")] = None,
    top: Annotated[int, typer.Option(min=0, help="How many tensors to list.")] = 10,
    as_json: Annotated[bool, typer.Option("--json", help="Print JSON, with every tensor.")] = False,
    **options: Any,
) -> None:
    """Measure a quantized model against the float one, and show where accuracy went."""
    with progress.bar("Comparing") as report:
        result = calib.compare(model, quantized, data, progress=report, **options)
    costs = {"float": result.reference, "quantized": result.quantized}
    if as_json:
        terminal.say_json(
            {
                "samples": result.samples,
                "random": result.random,
                "outputs": {name: _strict(error._asdict()) for name, error in result.outputs.items()},
                **{name: cost._asdict() for name, cost in costs.items()},
                "tensors": [_strict(tensor._asdict()) for tensor in result.tensors],
            }
        )
        return
    terminal.say(
        f"Compared on {result.samples:,} {'random samples, as a smoke test' if result.random else 'samples'}", ""
    )
    rows = [
        (name, _rounded(sqnr, 1), cosine, None if top1 is None else _rounded(100 * top1, 2))
        for name, (sqnr, cosine, top1) in result.outputs.items()
    ]
    terminal.say_table(("output", "SQNR dB", "cosine", "top-1 agreement %"), rows, "output")
    terminal.say("")
    sizes = [(name, round(size / 1e6, 3), round(latency * 1e3, 3)) for name, (size, latency) in costs.items()]
    terminal.say_table(("model", "size MB", "latency ms"), sizes)
    if worst := [tensor for tensor in result.tensors[:top] if tensor.added]:
        terminal.say("", "Where the error grows most:")
        ranked = [(t.name, t.operator, _rounded(t.sqnr, 1), float(f"{100 * t.added:.3g}")) for t in worst]
        terminal.say_table(("name", "operator", "SQNR dB", "noise added, % of signal"), ranked)


def _rounded(value: float | None, digits: int) -> float | None:
    return None if value is None else round(value, digits)


def _strict(fields: dict[str, Any]) -> dict[str, Any]:
    """JSON has no infinity, and null would make a perfect output look like a broken one."""
    limit = 1e308
    return {k: math.copysign(limit, v) if v in (math.inf, -math.inf) else v for k, v in fields.items()}
