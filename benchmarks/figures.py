"""Measurements that have a target, and the exit status that they give a benchmark."""

from typing import NamedTuple, NoReturn

import tables


class Figure(NamedTuple):
    """A measurement, and what it must stay under."""

    title: str
    value: float
    unit: str
    limit: float | None = None

    @property
    def missed(self) -> bool:
        return self.limit is not None and self.value >= self.limit


def conclude(title: str, figures: list[Figure]) -> NoReturn:
    """Print the figures, and exit with status 1 if any misses its target."""
    tables.table(title, ["", "Measured", "Target"], map(_row, figures))
    tables.hardware("onnxruntime", "numpy", "numba")
    raise SystemExit(1 if any(figure.missed for figure in figures) else 0)


def _row(figure: Figure) -> list[str]:
    decimals = 0 if figure.value >= 100 else 1
    target = "" if figure.limit is None else f"under {figure.limit:,}{figure.unit}"
    return [figure.title, f"{figure.value:,.{decimals}f}{figure.unit}", target + ", missed" * figure.missed]
