"""The methods of a dump and a tensor that choose ranges."""

from collections.abc import Mapping
from typing import Any

from calib.core.dump import Dump, Tensor
from calib.core.ranges import Override, Range, Ranges, choose_all


class RangeTensor(Tensor):
    """The part of `TensorStats` that chooses ranges."""

    def range(self, method: str = "minmax", **options: Any) -> Range | None:
        """(low, high) for a quantizer, or None if it never held a finite value. A mask's fill never sets it.

        The methods are minmax, percentile, entropy, mse, mean, sample-percentile and moving-average. The options are
        `bits`, `symmetric`, `power_of_two`, and the method's own: `percentile`, `average_batch`, `average_constant`.
        """
        choice = choose_all([self], method, **options).get(self.key)
        return None if choice is None else (choice.low, choice.high)


class RangeStats:
    """The part of `Stats` that chooses ranges."""

    dump: Dump

    def ranges(
        self, method: str = "minmax", *, overrides: Mapping[str, Override] | None = None, **options: Any
    ) -> Ranges:
        """(low, high) by name, with the options of `TensorStats.range`. Its `empty` names the tensors that have none.

        `overrides` maps a name, a pattern of names or an operator to another method, to a fixed (low, high), or to a
        dict of options. Where several match, the last wins.
        """
        tensors = self.dump.tensors()
        names = {name: [tensors[row] for row in rows] for name, rows in self.dump.catalog.rows_by_name.items()}
        return Ranges(choose_all(tensors, method, overrides=overrides, **options), names)
