"""The result of `compare` or `quantize` as a page, and in a notebook. Both are made from the result's `as_json()`."""

import re
from collections.abc import Sequence
from pathlib import PurePath
from typing import TYPE_CHECKING, Any, NamedTuple

from calib.core.errors import needs_extra
from calib.core.findings.finding import counted
from calib.io.pages import render

if TYPE_CHECKING:
    from pandas import DataFrame

Json = dict[str, Any]

SHOWN = 10
_SMOKE_TEST = "The samples were random, so this is a smoke test only."
INFINITE = 1e308
"""What stands for infinity in a result's JSON."""


class Tile(NamedTuple):
    """One figure of the verdict."""

    label: str
    value: str
    detail: str


class TableColumn(NamedTuple):
    """A field of the rows, as verdict.js shows it."""

    field: str
    label: str
    kind: str = ""
    """"long" for text that may wrap; "percent" or "decibels" for a number."""


class Verdict(NamedTuple):
    """What is shown of either kind of result."""

    title: str
    subject: str
    severity: str
    """"error", "warning" or "success"."""
    headline: str
    lines: list[str]
    tiles: list[Tile]
    rows_title: str
    rows_note: str
    columns: list[TableColumn]
    rows: list[Json]
    """In the network's order. Each has a "name", an "operator", and a "share" of the outputs' noise or None."""
    blame_note: str
    worst: list[tuple[str, str, str]]
    """Samples: the name, the output and its SQNR."""
    activations: Sequence[tuple[str, str, str, str]] = ()
    """The name, the type, the range and the reason."""


def page(data: Json) -> str:
    """One HTML file that works offline."""
    verdict = _read(data)
    fields = [column.field for column in verdict.columns]
    script_data = {
        "columns": [column._asdict() for column in verdict.columns],
        "rows": [[row[field] for field in fields] for row in verdict.rows],
    }
    return render("verdict.html", verdict=verdict, data=script_data)


def notebook(data: Json) -> str:
    """The verdict and the few most harmful rows, with no script."""
    verdict = _read(data)
    harmful = sorted(verdict.rows, key=lambda row: -(row["share"] or 0))[:SHOWN]
    rows = [[_cell(row[column.field], column.kind) for column in verdict.columns] for row in harmful]
    footer = (
        f"The {SHOWN} most harmful of {len(verdict.rows):,}; to_pandas() has all." if len(verdict.rows) > SHOWN else ""
    )
    return render("verdict_summary.html", verdict=verdict, rows=rows, footer=footer)


def frame(data: Json) -> "DataFrame":
    """A row for each row of the page's table, in the network's order."""
    with needs_extra("notebook"):
        import pandas

    verdict = _read(data)
    table = pandas.DataFrame(verdict.rows or {column.field: [] for column in verdict.columns})
    numbers = [column.field for column in verdict.columns if column.kind in ("percent", "decibels")]
    return table.astype(dict.fromkeys(numbers, float)).replace({INFINITE: float("inf"), -INFINITE: -float("inf")})


def _read(data: Json) -> Verdict:
    return _quantization(data) if "layers" in data else _comparison(data)


def _quantization(data: Json) -> Verdict:
    measured, layers = data["measured"] or {}, data["layers"]
    if scores := measured.get("scorecard"):
        samples = counted(scores["samples"], "held-back sample" if measured["held_back"] else "sample")
        caveat = "" if measured["held_back"] else "They helped to shape the model, so others may do worse."
        caveat = _SMOKE_TEST if data["random"] else caveat
        severity, headline = _judge(scores, [], samples, caveat)
    else:
        severity, headline = "warning", "Accuracy was not measured."
    before = {"size": data["original_size"], "latency": measured.get("original_latency")}
    after = {"size": data["size"], "latency": measured.get("latency")}
    activations = {tensor["name"]: tensor for tensor in data["tensors"]}
    shares = _shares([layer["harm"] for layer in layers])
    return Verdict(
        title="Quantization",
        subject=f"{PurePath(data['files'][0]).name} for {data['target']}",
        severity=severity,
        headline=headline,
        lines=[_without_folders(line, data["files"]) for line in data["summary"]],
        tiles=[*(_accuracy_tiles(scores) if scores else ()), *_cost_tiles(before, after)],
        rows_title="What each layer got",
        rows_note="The blame is estimated from the dump. It ranks the layers, and is no measure of accuracy.",
        columns=[
            TableColumn("name", "name", "long"),
            TableColumn("operator", "operator"),
            TableColumn("mode", "mode"),
            TableColumn("weight_type", "weights"),
            TableColumn("input_type", "input"),
            TableColumn("why", "why, and what was done", "long"),
            TableColumn("share", "blame %", "percent"),
        ],
        rows=[_layer_row(layer, activations) | {"share": share} for layer, share in zip(layers, shares, strict=True)],
        blame_note="estimated for each layer's weights and input",
        worst=_worst(scores) if scores else [],
        activations=[
            (each["name"], _type(each["encoding"]), _range(each["encoding"]), each["reason"])
            for each in data["tensors"]
        ],
    )


def _without_folders(line: str, files: list[str]) -> str:
    """Pages are passed around, so they name files and not where those lie."""
    for file in files:
        line = line.replace(file, PurePath(file).name)
    return _without_tokenizer_folder(line)


def _without_tokenizer_folder(line: str) -> str:
    """The note on inherited preprocessing ends with the path at which the tokenizer was found."""
    return re.sub(r"(--tokenizer '?).*[/\\]", r"\1", line)


def _layer_row(layer: Json, activations: dict[str, Json]) -> Json:
    """A layer's decision, with its encodings and reasons as text."""
    input_type, weights = _type(layer["input_encoding"]), layer["weight_encoding"] or {}
    unusual_input = layer["input_encoding"] and input_type not in ("uint8", "int8")
    reasons: list[Any] = [
        layer["reason"],
        unusual_input and layer["input"] in activations and f"input: {activations[layer['input']]['reason']}",
        layer["smoothed"] and "smoothed",
        layer["bias_corrected"] and "bias corrected",
    ]
    plain = {field: value for field, value in layer.items() if not field.endswith("_encoding")}
    weight_type = ", ".join(filter(None, [_type(weights), weights.get("method")]))
    return plain | {"weight_type": weight_type, "input_type": input_type, "why": "; ".join(filter(None, reasons))}


def _type(encoding: Json | None) -> str:
    if not encoding:
        return "float"
    return f"dynamic {encoding['type']}" if encoding.get("dynamic") else str(encoding["type"])


def _range(encoding: Json | None) -> str:
    if not encoding or "range" not in encoding or encoding["dynamic"]:
        return ""
    return " to ".join(f"{end:.4g}" for end in encoding["range"])


def _comparison(data: Json) -> Verdict:
    before, after = data["float"], data["quantized"]
    samples = counted(data["samples"], "random sample" if data["random"] else "sample")
    severity, headline = _judge(data, data["failures"], samples, _SMOKE_TEST if data["random"] else "")
    tensors = sorted(data["tensors"], key=lambda tensor: tensor["position"])
    # Tensors that can only be quantized together each carry the noise of them all.
    shares = _shares([tensor["added"] / (1 + len(tensor["together"])) for tensor in tensors])
    return Verdict(
        title="Comparison",
        subject=f"{after['name']} against {before['name']}",
        severity=severity,
        headline=headline,
        lines=[*data["verdict"], *map(_without_tokenizer_folder, data["notes"])],
        tiles=[*_accuracy_tiles(data), *_cost_tiles(before, after)],
        rows_title="What was quantized",
        rows_note="The outputs' SQNR with only this quantized, and with this and all that is blamed more in "
        "float; then the tensor's own.",
        columns=[
            TableColumn("name", "name", "long"),
            TableColumn("operator", "operator"),
            TableColumn("cause", "quantized"),
            TableColumn("basis", "figures"),
            TableColumn("share", "blame %", "percent"),
            TableColumn("sqnr", "only this, dB", "decibels"),
            TableColumn("without", "in float, dB", "decibels"),
            TableColumn("local_sqnr", "own, dB", "decibels"),
        ],
        rows=[
            tensor | {"share": share, "basis": _basis(tensor)} for tensor, share in zip(tensors, shares, strict=True)
        ],
        blame_note=f"from the outputs' noise with each quantized alone, on {counted(data['blame_samples'], 'sample')}",
        worst=_worst(data),
    )


def _basis(tensor: Json) -> str:
    if not tensor["measured"]:
        return "estimated"
    return f"measured with {counted(len(tensor['together']), 'other')}" if tensor["together"] else "measured"


def _judge(scores: Json, failures: list[str], samples: str, caveat: str) -> tuple[str, str]:
    """The severity and the headline, from a scorecard's JSON."""
    if scores["broken"]:
        return "error", " ".join(["The quantized model is broken.", scores["broken"], *failures])
    if failures:
        return "error", " ".join(["A goal was missed.", *failures])
    if accuracy := scores["accuracy"]:
        headline = f"Accuracy is {accuracy['quantized']:.2f}%, against {accuracy['reference']:.2f}% in float"
    elif scores["sqnr"] >= INFINITE:
        headline = "The outputs are identical"
    else:
        headline = f"The outputs keep an SQNR of {_cell(scores['sqnr'], 'decibels')} dB"
    return "warning" if caveat else "success", f"{headline}, on {samples}. {caveat}".strip()


def _accuracy_tiles(scores: Json) -> list[Tile]:
    tiles = [Tile("SQNR", f"{_cell(scores['sqnr'], 'decibels')} dB", "at the worst output")]
    if accuracy := scores["accuracy"]:
        tiles.insert(0, Tile("Accuracy", f"{accuracy['quantized']:.2f}%", f"{accuracy['reference']:.2f}% in float"))
    return tiles


def _cost_tiles(before: Json, after: Json) -> list[Tile]:
    costs = [("Size", "size", 1e-6, "MB"), ("Latency", "latency", 1e3, "ms"), ("Per token", "per_token", 1e3, "ms")]
    return [
        Tile(label, f"{_short(after[key] * factor)} {unit}", f"{_short(before[key] * factor)} {unit} in float")
        for label, key, factor, unit in costs
        if after.get(key) and before.get(key)
    ]


def _worst(scores: Json) -> list[tuple[str, str, str]]:
    return [(sample["name"], sample["output"], _cell(sample["sqnr"], "decibels")) for sample in scores["worst"]]


def _shares(noises: list[float | None]) -> list[float | None]:
    """Each one's part of their sum. They are scaled first, since the sum of two that are `INFINITE` overflows."""
    greatest = max(filter(None, noises), default=0)
    total = sum(noise / greatest for noise in noises if noise)
    return [noise and noise / greatest / total for noise in noises]


def _short(value: float) -> str:
    return f"{value:,.0f}" if value >= 100 else f"{value:.3g}"


def _cell(value: Any, kind: str) -> str:
    if value is None:
        return "-"
    if kind == "decibels":
        return f"{value:.1f}" if abs(value) < INFINITE else "∞" if value > 0 else "-∞"
    return f"{100 * value:.1f}" if kind == "percent" else str(value)
