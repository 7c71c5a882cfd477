"""`calib.diff`."""

from dataclasses import dataclass
from typing import Any

from calib.api.load import StatsOrPath, as_stats
from calib.core import drift
from calib.core.arguments import public
from calib.core.drift import Change
from calib.core.errors import CalibError
from calib.core.findings.finding import is_fed

HEADERS = ("name", "a low", "a high", "b low", "b high", "growth", "distance", "clipped %")
SHOWN = 20


@dataclass(frozen=True, repr=False)
class Diff:
    """How dump b differs from dump a. Constants are left out."""

    tensors: list[Change]
    """Those in both, the most clipped first."""
    only_in_a: list[str]
    only_in_b: list[str]
    random: bool
    """Whether either dump holds random data."""

    @property
    def clipped(self) -> float | None:
        """The greatest share of any tensor's values in b that a's range would clip; None if that is unknown."""
        shares = [change.clipped for change in self.tensors if change.clipped is not None]
        return max(shares) if len(shares) == len(self.tensors) else None

    def describe(self) -> list[str]:
        """The outcome, in a few sentences."""
        by_name = sum(change.matched_by == "name" for change in self.tensors)
        lines = [
            f"Matched {len(self.tensors) - by_name:,} tensors by fingerprint and {by_name:,} by name; "
            f"{len(self.only_in_a):,} are only in a and {len(self.only_in_b):,} only in b."
        ]
        exceeding = sum(change.clipped != 0 for change in self.tensors)
        if self.clipped is None:
            lines.append(f"b passes {exceeding:,} of a's ranges. It has no histograms, so by what share is unknown.")
        elif self.clipped:
            worst = f"at most {100 * self.clipped:.3g}% of the values, in {self.tensors[0].name}"
            lines.append(f"a's ranges would clip {exceeding:,} of b's tensors: {worst}.")
        else:
            lines.append("a's ranges would clip none of b's values.")
        return [*lines, "At least one of the dumps holds random data."] if self.random else lines

    def rows(self) -> list[tuple[Any, ...]]:
        """`tensors` as a table under `HEADERS`."""
        return [
            (c.name, *(_short(x) for x in (c.a_low, c.a_high, c.b_low, c.b_high, c.growth)), *_shares(c))
            for c in self.tensors
        ]

    def __repr__(self) -> str:
        return f"<Diff of {len(self.tensors):,} tensors: clipped={self.clipped}>"

    def _repr_html_(self) -> str:
        from calib.io.pages import render

        return render("summary.html", description=self.describe(), tables=[(HEADERS, self.rows()[:SHOWN])])


@public
def diff(a: StatsOrPath, b: StatsOrPath, method: str = "minmax", **options: Any) -> Diff:
    """Compare two datasets on one model, or two versions of a model. `method` and `options` choose a's ranges and b's.

    Tensors are matched by fingerprint, and then by name.
    """
    old, new = as_stats(a), as_stats(b)
    for label, stats in (("a", old), ("b", new)):
        if not stats.samples:
            raise CalibError(f"{stats.path or label} holds no samples, so there is nothing to compare")
    a_tensors, b_tensors = ([tensor for tensor in stats if not tensor.info.constant] for stats in (old, new))
    pairs = drift.match(a_tensors, b_tensors)
    # The inputs of any two models look alike, so a gate would pass on the wrong dump if they were enough.
    if all(is_fed(y.info) for _, y, _ in pairs) and not (pairs and len(pairs) == len(b_tensors)):
        raise CalibError("the dumps share no operation, by fingerprint or by name: they are of unrelated models")
    a_ranges, b_ranges = (stats.ranges(method, **options).by_key for stats in (old, new))
    changes = [drift.change(x, y, how, a_ranges.get(x.key), b_ranges.get(y.key)) for x, y, how in pairs]
    changes.sort(key=lambda c: (1 if c.clipped is None else c.clipped, c.distance or 0, c.growth or 0), reverse=True)
    a_keys, b_keys = {change.a_key for change in changes}, {change.b_key for change in changes}
    return Diff(
        changes,
        [tensor.name for tensor in a_tensors if tensor.key not in a_keys],
        [tensor.name for tensor in b_tensors if tensor.key not in b_keys],
        old.dump.random or new.dump.random,
    )


def _short(value: float | None) -> float | None:
    return None if value is None else float(f"{value:.4g}")


def _shares(change: Change) -> tuple[float | None, float | None]:
    distance = None if change.distance is None else round(change.distance, 3)
    return distance, None if change.clipped is None else _short(100 * change.clipped)
