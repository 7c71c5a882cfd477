"""`calib plan`."""

from collections import Counter
from pathlib import Path
from typing import Annotated, Any

import typer

import calib
from calib_cli import terminal
from calib_cli.groups import including
from calib_cli.run_options import Only, runtime_options


@including(runtime_options)
def plan(
    model: Annotated[Path, typer.Argument(help="An ONNX file, or the folder of a ONE package.")],
    minmax_only: Annotated[bool, typer.Option("--minmax-only", help="Plan for min and max alone.")] = False,
    only: Only = None,
    as_json: Annotated[bool, typer.Option("--json", help="Print JSON.")] = False,
    **options: Any,
) -> None:
    """Show how each tensor would be recorded, or why it would not."""
    planned = calib.plan(model, minmax_only=minmax_only, only=only or None, **options)
    headers = ("key", "name", "operator", "type", "channel_axis", "how", "why")
    rows = [
        (str(t.key), t.name, t.operator, t.element_type, t.channel_axis, how, why) for t, how, why in planned.choices
    ]
    if as_json:
        inputs = [spec._asdict() | {"dtype": spec.dtype.name} for spec in planned.inputs]
        tensors = [dict(zip(headers, row, strict=True)) for row in rows]
        terminal.say_json({"inputs": inputs, "segments": planned.segments, "tensors": tensors})
        return
    terminal.say_table(headers, rows)
    count = Counter(choice.how for choice in planned.choices)
    terminal.say(
        "",
        f"{len(rows) - count['skip']:,} tensors to record: {count['tap']:,} tapped, {count['shortcut']:,} by shortcut, "
        f"{count['constant']:,} constant. {count['skip']:,} skipped. Segments: {planned.segments:,}.",
    )
    for spec in planned.inputs:
        if spec.required:
            shape = (
                "any shape"
                if spec.shape is None
                else f"[{', '.join(str('?' if d is None else d) for d in spec.shape)}]"
            )
            terminal.say(f"Input {spec.name}: {spec.dtype.name} {spec.kind}, {shape}")
