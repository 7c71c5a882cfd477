"""The objects that users hold: a dump, and one tensor in it. Plots and pages are imported on first use."""

import os
from collections.abc import Iterator, Mapping, Sequence
from difflib import get_close_matches
from functools import cached_property
from numbers import Integral
from pathlib import Path
from typing import TYPE_CHECKING, Any

from calib.core import findings, overview
from calib.core.arguments import public
from calib.core.catalog import TensorInfo
from calib.core.dump import Dump, Tensor
from calib.core.errors import CalibError, UnknownTensorError, needs_extra
from calib.core.estimates import RoundingEstimates, estimate
from calib.core.findings.finding import Finding
from calib.core.histogram import Floats
from calib.core.keys import KINDS, Key
from calib.core.ranges import Override, Range, Ranges, choose_all
from calib.io import dumpfile, outputs

if TYPE_CHECKING:
    from matplotlib.axes import Axes
    from pandas import DataFrame

Position = tuple[int, ...]


class TensorStats(Tensor):
    """One tensor's statistics. `min` and `max` are of its finite values, and None if it never held one."""

    @public
    def range(self, method: str = "minmax", **options: Any) -> Range | None:
        """(low, high) for a quantizer, or None if it never held a finite value. A mask's fill never sets it.

        The methods are minmax, percentile, entropy, mse, mean, sample-percentile and moving-average. The options are
        `bits`, `symmetric`, `power_of_two`, and the method's own: `percentile`, `average_batch`, `average_constant`.
        """
        choice = choose_all([self], method, **options).get(self.key)
        return None if choice is None else (choice.low, choice.high)

    @public
    def plot(self, ax: "Axes | Sequence[Axes] | None" = None, *, kind: str | None = None) -> "Axes":
        """Draw the "histogram" with each method's range, and the ranges of the "channels" and the "samples".

        With no `ax`, a new figure holds each view that applies, or only `kind`. Given axes take a view each, in that
        order. The first axes are returned.
        """
        from calib.io import plots

        return plots.tensor(self, ax, kind)

    def _repr_html_(self) -> str:
        from calib.io.pages import notebook

        return notebook.tensor_summary(self)


class KeyedMap(Mapping[Position, TensorStats]):
    """Tensors by (model, subgraph, position). An operation's later outputs take a fourth number."""

    def __init__(self, kind: str, tensors: dict[Position, TensorStats], skipped: list[TensorInfo]) -> None:
        self._kind, self._tensors, self._skipped = kind, tensors, skipped

    def __getitem__(self, position: Position) -> TensorStats:
        if not isinstance(position, tuple) or len(position) not in (3, 4) or not _are_integers(position):
            raise UnknownTensorError(f"{self._kind} takes (model, subgraph, position), not {position!r}")
        key = Key(self._kind, *position)
        if _position(key) in self._tensors:
            return self._tensors[_position(key)]
        reasons = [tensor.skipped for tensor in self._skipped if tensor.key == key]
        raise UnknownTensorError(f"{key} was not recorded: {reasons[0]}" if reasons else f"there is no {key}")

    def __iter__(self) -> Iterator[Position]:
        return iter(self._tensors)

    def __len__(self) -> int:
        return len(self._tensors)

    def __repr__(self) -> str:
        return f"<{self._kind}: {len(self)} tensors>"


class Stats:
    """The statistics of a recording. Index it by tensor name, or iterate over its tensors in graph order."""

    def __init__(self, dump: Dump, path: Path | None = None) -> None:
        if not isinstance(dump, Dump):
            raise CalibError(f"a Stats comes from calib.record or calib.load, and is not made from {dump!r}")
        self.dump = dump
        self.path = path
        """The file that holds this dump, if one does."""

    @property
    def files(self) -> list[Path]:
        """Its file, if it has one, as a list of inputs that no output may overwrite."""
        return [self.path] if self.path else []

    @property
    def samples(self) -> int:
        """How many samples were recorded."""
        return len(self.dump.samples)

    @property
    def skipped(self) -> list[TensorInfo]:
        """The tensors that were not recorded, each with its reason in `skipped`."""
        return self.dump.catalog.skipped

    @cached_property
    def ops(self) -> KeyedMap:
        """By (model, subgraph, operation), or (model, subgraph, operation, output)."""
        return self._keyed("ops")

    @cached_property
    def inputs(self) -> KeyedMap:
        """By (model, subgraph, IO)."""
        return self._keyed("inputs")

    @cached_property
    def outputs(self) -> KeyedMap:
        """By (model, subgraph, IO). Each is the same object as the operation output or the input that it is."""
        outputs = self.dump.catalog.outputs
        return KeyedMap("outputs", {key: self._tensors[row] for key, row in outputs.items()}, self.skipped)

    @public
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

    @cached_property
    def estimates(self) -> RoundingEstimates:
        """What rounding each tensor to 8 bits costs; `sqnr` and `harm` are its parts."""
        return estimate(self.dump)

    @property
    def sqnr(self) -> Floats:
        """In graph order, each tensor's estimated SQNR in dB at 8 bits from min to max; NaN where there is none."""
        return self.estimates.sqnr

    @property
    def harm(self) -> Floats:
        """In graph order, each tensor's estimated share of the noise that 8-bit rounding causes at the outputs.

        It is NaN where that is unknown, and for a tensor that a quantizer does not round.
        """
        return self.estimates.harm

    def findings(self) -> list[Finding]:
        """What will hurt a model quantized from this dump, worst first."""
        return list(self._findings)

    def to_pandas(self) -> "DataFrame":
        """A row for each tensor, in graph order: its key as text and as numbers, its name and its statistics."""
        with needs_extra("notebook"):
            import pandas

        table = pandas.DataFrame(overview.records(self.dump, self.estimates), columns=overview.COLUMNS)
        keys = pandas.DataFrame([tensor.key for tensor in self.dump.catalog.tensors], columns=Key._fields)
        frame = table.astype(dict.fromkeys(("min", "max", "sqnr", "harm"), float)).join(keys)
        frame.attrs["random"] = self.dump.random
        return frame

    @public
    def plot(self, ax: "Axes | Sequence[Axes] | None" = None) -> "Axes":
        """Draw each tensor's range in graph order, on `ax` or a new figure, and return the axes."""
        from calib.io import plots

        return plots.network(self.dump, ax)

    @public
    def save(self, path: str | os.PathLike[str], *, force: bool = False) -> None:
        """Write the dump as HDF5, atomically. `force` is as for `calib.record`."""
        outputs.check_dump(Path(path), force=force, random=self.dump.random)
        dumpfile.write(Path(path), self.dump)

    def __getitem__(self, name: str | Key) -> TensorStats:
        if isinstance(name, Key) and name.kind in KINDS:
            keyed: KeyedMap = getattr(self, name.kind)
            return keyed[name[1:]]
        if not isinstance(name, str):
            raise UnknownTensorError(f"a tensor is looked up by its name or its key, not by {name!r}")
        rows = self.dump.catalog.rows_by_name.get(name)
        if rows is None:
            raise UnknownTensorError(self._why_unknown(name))
        if len(rows) > 1:
            keys = ", ".join(str(self._tensors[row].key) for row in rows)
            raise CalibError(f"{len(rows)} tensors are named {name!r}; look one up by its key: {keys}")
        return self._tensors[rows[0]]

    def __contains__(self, name: object) -> bool:
        if isinstance(name, Key):
            return name.kind in KINDS and name[1:] in getattr(self, name.kind)
        return isinstance(name, str) and name in self.dump.catalog.rows_by_name

    def __iter__(self) -> Iterator[TensorStats]:
        return iter(self._tensors)

    def __len__(self) -> int:
        return len(self.dump.catalog.tensors)

    def __repr__(self) -> str:
        models = ", ".join(repr(model.name) for model in self.dump.catalog.models)
        kind = "random samples" if self.dump.random else "samples"
        return f"<Stats of {models}: {len(self):,} tensors over {self.samples:,} {kind}>"

    def _repr_html_(self) -> str:
        from calib.io.pages import notebook

        return notebook.dump_summary(self.dump, self.estimates, self._findings)

    def _ipython_key_completions_(self) -> list[str]:
        return list(self.dump.catalog.rows_by_name)

    @cached_property
    def _findings(self) -> list[Finding]:
        return findings.find(self.dump, self.estimates)

    @cached_property
    def _tensors(self) -> list[TensorStats]:
        return [TensorStats(self.dump, row) for row in range(len(self))]

    def _keyed(self, kind: str) -> KeyedMap:
        return KeyedMap(kind, {_position(t.key): t for t in self._tensors if t.key.kind == kind}, self.skipped)

    def _why_unknown(self, name: str) -> str:
        for tensor in self.skipped:
            if tensor.name == name:
                return f"{name!r} was not recorded: {tensor.skipped}"
        close = get_close_matches(name, self.dump.catalog.rows_by_name)
        return f"no tensor is named {name!r}" + (f"; the nearest are {', '.join(map(repr, close))}" if close else "")


def _are_integers(values: tuple[object, ...]) -> bool:
    return all(isinstance(value, Integral) for value in values)


def _position(key: Key) -> Position:
    return key[1:] if key.output else key[1:4]
