"""What a dump and a tensor show of themselves in a notebook: tables, with no script."""

from calib.core import overview, views
from calib.core.dump import Dump, Tensor
from calib.core.estimates import RoundingEstimates
from calib.core.findings.finding import Finding
from calib.core.places import Places
from calib.io.pages import render

SHOWN = 10
QUANTILES = (0.001, 0.01, 0.5, 0.99, 0.999)


def tensor_summary(tensor: Tensor) -> str:
    """Its counts, its quantiles, and its range by each method."""
    channels = tensor.dump.totals.channel_total(tensor.row)
    facts: list[object] = [
        str(tensor.key),
        tensor.operator,
        tensor.info.element_type,
        channels and f"{channels:,} channels",
    ]
    facts += [tensor.info.constant and "constant", tensor.dump.random and "from random data"]
    places = Places(tensor.dump)
    facts += [tensor.min is None and views.why_empty(tensor, places)]
    description = [tensor.name, ", ".join(map(str, filter(None, facts))), *filter(None, [places.describe(tensor.key)])]
    values = [tensor.min, tensor.max, tensor.count, tensor.nan_count, tensor.inf_count]
    quantiles = [] if tensor.dump.minmax_only or tensor.min is None else [list(map(tensor.quantile, QUANTILES))]
    tables = [
        (("min", "max", "finite values", "NaN", "Inf"), [values]),
        ([f"{100 * q:g}%" for q in QUANTILES], quantiles),
        (("method", "low", "high"), [(method, *ends) for method, ends in views.method_ranges(tensor).items()]),
    ]
    return render("summary.html", description=description, tables=tables)


def dump_summary(dump: Dump, estimates: RoundingEstimates, findings: list[Finding]) -> str:
    """What was recorded, the findings, and the few tensors that matter most."""
    if dump.sensitivity is not None:
        order, which = "harm", "whose rounding harms the outputs most"
    elif dump.minmax_only:
        order, which = "range", "of widest range"
    else:
        order, which = "sqnr", "that lose the most at 8 bits"
    footer = f"The {SHOWN} tensors {which}; to_pandas() has all." if len(dump.catalog.tensors) > SHOWN else ""
    columns = ("key", "name", "operator", "min", "max")
    rows = [
        [*(record[column] for column in columns), record["sqnr"], overview.percent(record["harm"])]
        for record in overview.select(dump, estimates, order=order if footer else None, top=SHOWN)
    ]
    tables = [((*columns, "SQNR dB", "harm %"), rows)]
    return render("summary.html", description=overview.describe(dump), findings=findings, tables=tables, footer=footer)
