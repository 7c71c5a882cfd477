"""How an output with one row for each sample changes from sample to sample.

SQNR takes its signal within each row, which suits classes and features. It misleads for a row of predicted quantities:
these may be nearly equal, as in a forecast, or differ mostly by constants, as a face's landmarks do.
"""

import numpy as np

from calib.core.metrics import Rows

_ENOUGH_ROWS = 8


class Variation:
    """Running sums for each column, in both models."""

    def __init__(self, width: int) -> None:
        self.width, self._rows = width, 0
        self._totals, self._squares = np.zeros((2, width)), np.zeros((2, width))

    def add(self, wanted: Rows, actual: Rows) -> None:
        """Count some rows."""
        both = np.stack([wanted, actual], dtype=np.float64)
        with np.errstate(all="ignore"):
            self._totals += both.sum(axis=1)
            self._squares += np.square(both).sum(axis=1)
        self._rows += len(wanted)

    def energies(self) -> tuple[float, float]:
        """Of the float and the quantized values about their columns' means. Both are 0 if the rows cannot show that."""
        if self._rows < _ENOUGH_ROWS or not np.isfinite(self._squares).all():
            return 0.0, 0.0
        wanted, actual = (self._squares - np.square(self._totals) / self._rows).sum(axis=1).tolist()
        above_float_rounding = wanted > 1e-10 * self._squares[0].sum()
        return (wanted, actual) if above_float_rounding else (0.0, 0.0)
