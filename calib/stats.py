"""The objects that users hold: a dump, and one tensor in it."""

import os
from collections.abc import Iterator, Mapping
from difflib import get_close_matches
from functools import cached_property
from pathlib import Path

from calib.core.catalog import TensorInfo
from calib.core.dump import Dump, Tensor
from calib.core.errors import CalibError, UnknownTensorError
from calib.core.keys import Key
from calib.inspecting import InspectStats, InspectTensor
from calib.io import atomic, dumpfile
from calib.ranging import RangeStats, RangeTensor

Position = tuple[int, ...]


class TensorStats(RangeTensor, InspectTensor, Tensor):
    """One tensor's statistics. `min` and `max` are of its finite values, and None if it never held one."""


class KeyedMap(Mapping[Position, TensorStats]):
    """Tensors by (model, subgraph, position). An operation's later outputs take a fourth number."""

    def __init__(self, kind: str, tensors: dict[Position, TensorStats], skipped: list[TensorInfo]) -> None:
        self._kind, self._tensors, self._skipped = kind, tensors, skipped

    def __getitem__(self, position: Position) -> TensorStats:
        if not isinstance(position, tuple) or len(position) not in (3, 4):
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


class Stats(RangeStats, InspectStats):
    """The statistics of a recording. Index it by tensor name, or iterate over its tensors in graph order."""

    def __init__(self, dump: Dump, path: Path | None = None, sources: tuple[Path, ...] = ()) -> None:
        self.dump = dump
        self.path = path
        """The file that holds this dump, if one does."""
        self.sources = sources
        """The models and data that it was just recorded from, which no output may overwrite."""

    @property
    def files(self) -> list[Path]:
        """The files that nothing made from it may overwrite: its own, and its sources."""
        return [*self.sources, *filter(None, [self.path])]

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

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write the dump as HDF5, atomically."""
        atomic.check_output(Path(path), self.sources)
        dumpfile.write(Path(path), self.dump)

    def __getitem__(self, name: str | Key) -> TensorStats:
        if isinstance(name, Key):
            keyed: KeyedMap = getattr(self, name.kind)
            return keyed[name[1:]]
        rows = self.dump.catalog.rows_by_name.get(name)
        if rows is None:
            raise UnknownTensorError(self._why_unknown(name))
        if len(rows) > 1:
            keys = ", ".join(str(self._tensors[row].key) for row in rows)
            raise CalibError(f"{len(rows)} tensors are named {name!r}; look one up by its key: {keys}")
        return self._tensors[rows[0]]

    def __contains__(self, name: object) -> bool:
        return name in self.dump.catalog.rows_by_name

    def __iter__(self) -> Iterator[TensorStats]:
        return iter(self._tensors)

    def __len__(self) -> int:
        return len(self.dump.catalog.tensors)

    def __repr__(self) -> str:
        models = ", ".join(repr(model.name) for model in self.dump.catalog.models)
        kind = "random samples" if self.dump.random else "samples"
        return f"<Stats of {models}: {len(self):,} tensors over {self.samples:,} {kind}>"

    def _ipython_key_completions_(self) -> list[str]:
        return list(self.dump.catalog.rows_by_name)

    @cached_property
    def _tensors(self) -> list[TensorStats]:
        return [TensorStats(self.dump, row) for row in range(len(self))]

    def _keyed(self, kind: str) -> KeyedMap:
        return KeyedMap(kind, {_position(t.key): t for t in self._tensors if t.key.kind == kind}, self.skipped)

    def _why_unknown(self, name: str) -> str:
        for tensor in self.skipped:
            if tensor.name == name:
                return f"{name!r} was not recorded: {tensor.skipped}"
        close = get_close_matches(str(name), self.dump.catalog.rows_by_name)
        return f"no tensor is named {name!r}" + (f"; the nearest are {', '.join(map(repr, close))}" if close else "")


def _position(key: Key) -> Position:
    return key[1:] if key.output else key[1:4]
