"""What a dump and a tensor show of themselves in a notebook: tables, with no script."""

from calib.core import overview, views
from calib.core.dump import Dump, Tensor
from calib.core.findings.finding import Finding
from calib.core.histogram import Floats
from calib.io.pages import render

SHOWN = 10
QUANTILES = (0.001, 0.01, 0.5, 0.99, 0.999)


def tensor_summary(tensor: Tensor) -> str:
    """Its counts, its quantiles, and its range by each method."""
    channels = len(tensor.dump.totals.channels[tensor.row])
    facts: list[object] = [
        str(tensor.key),
        tensor.operator,
        tensor.info.element_type,
        channels and f"{channels:,} channels",
    ]
    facts += [tensor.info.constant and "constant", tensor.dump.random and "from random data"]
    values = [tensor.min, tensor.max, tensor.count, tensor.nan_count, tensor.inf_count]
    quantiles = [] if tensor.dump.minmax_only or tensor.min is None else [list(map(tensor.quantile, QUANTILES))]
    tables = [
        (("min", "max", "finite values", "NaN", "Inf"), [values]),
        ([f"{100 * q:g}%" for q in QUANTILES], quantiles),
        (("method", "low", "high"), [(method, *ends) for method, ends in views.method_ranges(tensor).items()]),
    ]
    return render("summary.html", description=[tensor.name, ", ".join(map(str, filter(None, facts)))], tables=tables)


def dump_summary(dump: Dump, sqnr: Floats, findings: list[Finding]) -> str:
    """What was recorded, the findings, and the few tensors that lose the most."""
    order, which = ("range", "of widest range") if dump.minmax_only else ("sqnr", "that lose the most at 8 bits")
    footer = f"The {SHOWN} tensors {which}; to_pandas() has all." if len(sqnr) > SHOWN else ""
    shown = overview.select(dump, sqnr, order=order if footer else None, top=SHOWN)
    columns = ("key", "name", "operator", "min", "max", "sqnr")
    return render(
        "summary.html",
        description=overview.describe(dump),
        findings=findings,
        tables=[((*columns[:-1], "SQNR dB"), [[record[column] for column in columns] for record in shown])],
        footer=footer,
    )
