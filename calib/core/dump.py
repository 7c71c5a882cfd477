"""Everything that a recording leaves, and the view of one tensor in it."""

from dataclasses import dataclass, field, fields
from typing import Any

import numpy as np
from numpy.typing import NDArray

from calib.core import moments
from calib.core.arguments import public
from calib.core.catalog import Catalog
from calib.core.dataset import DatasetInfo
from calib.core.deferred import Deferrable
from calib.core.errors import CalibError
from calib.core.histogram import Floats, Histogram
from calib.core.samples import SampleRows
from calib.core.sensitivity import Sensitivity
from calib.core.shapes import ShapeRange
from calib.core.totals import Totals


@dataclass(frozen=True)
class Dump:
    """The contents of a dump file."""

    catalog: Catalog
    totals: Totals
    samples: SampleRows
    datasets: list[DatasetInfo]
    options: dict[str, Any] = field(default_factory=dict)
    """Those that bear on the statistics, as JSON values: minmax_only, memory, providers, carry, set and so on."""
    versions: dict[str, str] = field(default_factory=dict)
    probe: Deferrable[Floats] = Deferrable()  # noqa: RUF009
    """(tensors, summaries) from one synthetic input; NaN for a tensor that it did not reach."""
    sensitivity: Deferrable[Sensitivity] = Deferrable()  # noqa: RUF009

    def __getstate__(self) -> dict[str, Any]:
        """A pickle or a copy holds the values of deferred fields, and not the model that they come from."""
        return {each.name: getattr(self, each.name) for each in fields(self)}

    @property
    def shapes(self) -> dict[str, ShapeRange]:
        """The sizes that each input's axes had, by its name. An input whose rank varied is left out."""
        return {name: seen for name, seen in (self.totals.shapes or {}).items() if seen}

    @property
    def fixed_inputs(self) -> dict[str, Any]:
        """The values that `--set` gave, by input, except the large ones of which only a hash was kept."""
        values = {name: value for name, value in self.options.get("set", {}).items() if not isinstance(value, dict)}
        empty = self.options.get("empty_shapes", {})
        return {name: np.zeros(empty[name], bool) if name in empty else value for name, value in values.items()}

    @property
    def minmax_only(self) -> bool:
        """Whether histograms and per-channel ranges are absent."""
        return bool(self.options.get("minmax_only"))

    @property
    def random(self) -> bool:
        """Whether any sample was made up."""
        return any(dataset.random for dataset in self.datasets)

    def tensors(self) -> list["Tensor"]:
        """Every recorded tensor, by row."""
        return [Tensor(self, row) for row in range(len(self.catalog.tensors))]


class Tensor:
    """One tensor's statistics. `min` and `max` are of its finite values, and None if it never held one."""

    def __init__(self, dump: Dump, row: int) -> None:
        self.dump = dump
        self.row = row
        self.info = dump.catalog.tensors[row]
        self.key = self.info.key
        self.name = self.info.name
        self.operator = self.info.operator
        low, high = dump.totals.extremes[row].tolist()
        self.min: float | None = None if low != low else low
        self.max: float | None = None if high != high else high
        counts: list[int] = dump.totals.counts[row].tolist()
        self.count, self.nan_count, self.inf_count = counts

    def __repr__(self) -> str:
        values = "no values" if self.min is None else f"[{self.min:.6g}, {self.max:.6g}] over {self.count:,} values"
        return f"<{self.key} {self.name!r}: {values}>"

    @property
    def per_sample(self) -> Floats:
        """(samples, 2): each sample's min and max, NaN where it gave no finite value."""
        return np.array(self.dump.samples.extremes[:, self.row])

    @property
    def unmasked_per_sample(self) -> Floats:
        """`per_sample` without a mask's fill, NaN where a sample gave nothing else."""
        extremes = self.per_sample
        if self.info.mask_role:
            extremes[:, 0] = self.dump.samples.unmasked_min[:, self.dump.catalog.masked[self.row]]
            extremes[np.isnan(extremes[:, 0])] = np.nan
        return extremes

    @property
    def channel_axis(self) -> int | None:
        """The axis along which the nearest weighted layer has its channels. It may be negative."""
        return self.info.channel_axis if self.dump.totals.channel_total(self.row) else None

    @property
    def channel_min(self) -> Floats | None:
        """Each channel's least finite value, NaN where it had none."""
        return self._channels(0)

    @property
    def channel_max(self) -> Floats | None:
        """Each channel's greatest finite value, NaN where it had none."""
        return self._channels(1)

    @property
    def channel_count(self) -> NDArray[np.uint64] | None:
        """How many finite values each channel had."""
        held = self._moments()
        return None if held is None else held[:, moments.COUNT].astype(np.uint64)

    @property
    def channel_mean(self) -> Floats | None:
        """The mean of each channel's finite values, NaN where it had none."""
        return self._moment(moments.MEAN)

    @property
    def channel_std(self) -> Floats | None:
        """The standard deviation of each channel's finite values, as `numpy.std` gives it; NaN where it had none."""
        variance = self._moment(moments.VARIANCE)
        return None if variance is None else np.sqrt(variance)

    @property
    def histogram(self) -> Histogram:
        """Of the finite values."""
        if self.dump.minmax_only:
            raise CalibError("this needs histograms, and the dump holds only min and max: record without --minmax-only")
        return self.dump.totals.histograms[self.row]

    @public
    def quantile(self, q: float) -> float | None:
        """The `q` quantile of the finite values, to within 0.8%; None if there were none."""
        if not 0 <= q <= 1:
            raise CalibError(f"a quantile lies between 0 and 1, not at {q}")
        histogram = self.histogram
        if self.min is None or self.max is None:
            return None
        if q in (0, 1):
            return self.max if q else self.min
        return min(max(histogram.quantile(q), self.min), self.max)

    def _channels(self, side: int) -> Floats | None:
        totals = self.dump.totals
        return totals.channels[self.row][:, side].copy() if totals.channel_total(self.row) else None

    def _moments(self) -> Floats | None:
        held = self.dump.totals.moments
        return None if held is None or not self.dump.totals.channel_total(self.row) else held[self.row]

    def _moment(self, column: int) -> Floats | None:
        held = self._moments()
        return None if held is None else np.where(held[:, moments.COUNT] > 0, held[:, column], np.nan)
