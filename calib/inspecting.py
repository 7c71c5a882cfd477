"""The methods of a dump and a tensor that serve a notebook. Each imports what it needs when it is called."""

from collections.abc import Sequence
from functools import cached_property
from typing import TYPE_CHECKING

from calib.core import findings, overview, sqnr, views
from calib.core.dump import Dump, Tensor
from calib.core.errors import needs_extra
from calib.core.findings.finding import Finding
from calib.core.histogram import Floats
from calib.core.keys import Key

if TYPE_CHECKING:
    from matplotlib.axes import Axes
    from pandas import DataFrame

SHOWN = 10
QUANTILES = (0.001, 0.01, 0.5, 0.99, 0.999)


class InspectTensor(Tensor):
    """The part of `TensorStats` that serves a notebook."""

    def plot(self, ax: "Axes | Sequence[Axes] | None" = None, *, kind: str | None = None) -> "Axes":
        """Draw the "histogram" with each method's range, and the ranges of the "channels" and the "samples".

        With no `ax`, a new figure holds each view that applies, or only `kind`. Given axes take a view each, in that
        order. The first axes are returned.
        """
        from calib.io import plots

        return plots.tensor(self, ax, kind)

    def _repr_html_(self) -> str:
        from calib.io.pages import render

        channels = len(self.dump.totals.channels[self.row])
        facts: list[object] = [
            str(self.key),
            self.operator,
            self.info.element_type,
            channels and f"{channels:,} channels",
        ]
        facts += [self.info.constant and "constant", self.dump.random and "from random data"]
        values = [self.min, self.max, self.count, self.nan_count, self.inf_count]
        quantiles = [] if self.dump.minmax_only or self.min is None else [list(map(self.quantile, QUANTILES))]
        tables = [
            (("min", "max", "finite values", "NaN", "Inf"), [values]),
            ([f"{100 * q:g}%" for q in QUANTILES], quantiles),
            (("method", "low", "high"), [(method, *ends) for method, ends in views.method_ranges(self).items()]),
        ]
        return render("summary.html", description=[self.name, ", ".join(map(str, filter(None, facts)))], tables=tables)


class InspectStats:
    """The part of `Stats` that serves a notebook."""

    dump: Dump

    @cached_property
    def sqnr(self) -> Floats:
        """In graph order, each tensor's estimated SQNR in dB at 8 bits from min to max; NaN where there is none."""
        return sqnr.estimate(self.dump)

    def findings(self) -> list[Finding]:
        """What will hurt a model quantized from this dump, worst first."""
        return list(self._findings)

    def to_pandas(self) -> "DataFrame":
        """A row for each tensor, in graph order: its key as text and as numbers, its name and its statistics."""
        with needs_extra("notebook"):
            import pandas

        table = pandas.DataFrame(overview.records(self.dump, self.sqnr), columns=overview.COLUMNS)
        keys = pandas.DataFrame([tensor.key for tensor in self.dump.catalog.tensors], columns=Key._fields)
        frame = table.astype(dict.fromkeys(("min", "max", "sqnr"), float)).join(keys)
        frame.attrs["random"] = self.dump.random
        return frame

    def plot(self, ax: "Axes | None" = None) -> "Axes":
        """Draw each tensor's range in graph order, on `ax` or a new figure, and return the axes."""
        from calib.io import plots

        return plots.network(self.dump, ax)

    def _repr_html_(self) -> str:
        from calib.io.pages import render

        order, which = (
            ("range", "of widest range") if self.dump.minmax_only else ("sqnr", "that lose the most at 8 bits")
        )
        footer = f"The {SHOWN} tensors {which}; to_pandas() has all." if len(self.sqnr) > SHOWN else ""
        shown = overview.select(self.dump, self.sqnr, order=order if footer else None, top=SHOWN)
        columns = ("key", "name", "operator", "min", "max", "sqnr")
        return render(
            "summary.html",
            description=overview.describe(self.dump),
            findings=self._findings,
            tables=[((*columns[:-1], "SQNR dB"), [[record[column] for column in columns] for record in shown])],
            footer=footer,
        )

    @cached_property
    def _findings(self) -> list[Finding]:
        return findings.find(self.dump, self.sqnr)
