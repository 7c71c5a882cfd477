"""A dump as a few sentences and a table, the same in the terminal, a notebook and the report."""

import math
from collections.abc import Callable
from fnmatch import fnmatchcase
from typing import Any

from calib.core import ranges, shards
from calib.core.catalog import TensorInfo
from calib.core.dump import Dump, Tensor
from calib.core.errors import CalibError
from calib.core.estimates import RoundingEstimates
from calib.core.findings.finding import counted

Record = dict[str, Any]

COLUMNS = (
    *("key", "name", "operator", "element_type", "constant"),
    *("min", "max", "count", "nan_count", "inf_count", "channels", "sqnr", "harm"),
)

ORDERS: dict[str, Callable[[Record], Any]] = {
    "name": lambda record: record["name"],
    "operator": lambda record: record["operator"],
    "min": lambda record: record["min"],
    "max": lambda record: None if record["max"] is None else -record["max"],
    "range": lambda record: None if record["max"] is None else record["min"] - record["max"],
    "count": lambda record: -record["count"],
    "nan": lambda record: -record["nan_count"],
    "inf": lambda record: -record["inf_count"],
    "sqnr": lambda record: record["sqnr"],
    "harm": lambda record: None if record["harm"] is None else -record["harm"],
}
"""Sort keys that put the most extreme first; None where a tensor has no such value, which puts it last."""


def describe(dump: Dump) -> list[str]:
    """What was recorded, then whatever a reader must know about what is absent."""
    catalog = dump.catalog
    models = ", ".join(model.name for model in catalog.models)
    samples = counted(len(dump.samples), "random sample" if dump.random else "sample")
    datasets = ", ".join(dict.fromkeys(dataset.name for dataset in dump.datasets))
    skipped = f" ({len(catalog.skipped):,} skipped)" if catalog.skipped else ""
    lines = [f"{models}: {counted(len(catalog.tensors), 'tensor')}{skipped} over {samples} from {datasets}"]
    if dump.options.get("source") == "one":
        lines.append("This is a min/max file of ONE, so counts are of runs and not of values.")
    if dump.minmax_only:
        lines.append("Only min and max were recorded, so SQNR, harm and outlier channels are unknown.")
    return lines + [f"Incomplete: {sentence}." for sentence in shards.missing(dump.datasets)]


def heading(dump: Dump) -> Record:
    """What `describe` says, as JSON values."""
    return {
        "models": [model._asdict() for model in dump.catalog.models],
        "datasets": [dataset.name for dataset in dump.datasets],
        "samples": len(dump.samples),
        "random": dump.random,
        "minmax_only": dump.minmax_only,
        "missing_shards": shards.missing(dump.datasets),
    }


def records(dump: Dump, estimates: RoundingEstimates) -> list[Record]:
    """By row, each tensor's `COLUMNS` as JSON values."""
    tensors = dump.catalog.tensors
    low, high = dump.totals.extremes.T.tolist()
    count, nan_count, inf_count = dump.totals.counts.T.tolist()
    columns = (
        [str(info.key) for info in tensors],
        *([getattr(info, field) for info in tensors] for field in ("name", "operator", "element_type", "constant")),
        *(map(_known, low), map(_known, high), count, nan_count, inf_count),
        map(dump.totals.channel_total, range(len(tensors))),
        map(_known, estimates.sqnr.round(1).tolist()),
        (_known(float(f"{share:.4g}")) for share in estimates.harm.tolist()),
    )
    return [dict(zip(COLUMNS, values, strict=True)) for values in zip(*columns, strict=True)]


def select(
    dump: Dump,
    estimates: RoundingEstimates,
    pattern: str = "",
    order: str | None = None,
    reverse: bool = False,
    top: int = 0,
    **options: Any,
) -> list[Record]:
    """The first `top` records that match, or all for 0. Range options add the "low" and "high" that they choose."""
    if order == "harm" and dump.sensitivity is None:
        flag = "--minmax-only" if dump.minmax_only else "--only" if "only" in dump.options else None
        cause = f"record it without {flag}" if flag else "record it again"
        raise CalibError(f"this dump does not say how much each tensor harms the outputs: {cause}, or sort by another")
    table = records(dump, estimates)
    rows = [row for row, info in enumerate(dump.catalog.tensors) if matches(info, pattern)]
    keys = {row: ORDERS[order](table[row]) if order else row for row in rows}
    known = sorted((row for row in rows if keys[row] is not None), key=keys.__getitem__, reverse=reverse)
    rows = (known + [row for row in rows if keys[row] is None])[: top or None]
    if options:
        # An override must match some tensor, though perhaps none of those listed.
        tensors = dump.tensors() if "overrides" in options else [Tensor(dump, row) for row in rows]
        chosen = ranges.choose_all(tensors, **options)
        for row in rows:
            table[row]["low"], table[row]["high"] = chosen.get(dump.catalog.tensors[row].key, (None, None))[:2]
    return [table[row] for row in rows]


def matches(tensor: TensorInfo, pattern: str) -> bool:
    """Whether `pattern` is part of the name, a glob for all of it, the operator or the key, in any case."""
    name, pattern = tensor.name.lower(), pattern.lower()
    if pattern in name or pattern == tensor.operator.lower() or fnmatchcase(name, pattern):
        return True
    return pattern.replace(" ", "") == str(tensor.key).replace(" ", "")


def percent(share: float | None) -> float | None:
    """A share for a table: in percent, to two decimals."""
    return None if share is None else round(100 * share, 2)


def _known(value: float) -> float | None:
    return value if math.isfinite(value) else None
