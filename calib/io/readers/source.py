"""What every reader gives: items, which selection and batching then turn into samples."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import Any, Literal, NamedTuple

from calib.core.dataset import Feed
from calib.core.labels import Label
from calib.io.readers import files

DataKind = Literal["arrays", "images", "sound", "text", "table"]
"""What data holds, which decides the preprocessing that applies to it. A table of text is "text"."""


class DataItem(NamedTuple):
    """A row, a file, a line or what an iterable yielded."""

    name: str
    where: str
    """Names it in errors."""
    load: Callable[[], Feed]
    """Reads and fits it, on any thread. The feed has a batch axis, which may be shorter than the model's."""
    labels: tuple[Label, ...] | None = None
    """One for each row of the feed, unless `labels_whole_file`."""
    labels_whole_file: bool = False
    """Whether there is one label, from a list or a folder's name, however many rows the file has."""


@dataclass(frozen=True)
class DataSource:
    """Opened data. `items` gives the item at a position, or is an iterator where the data can only be read in order."""

    items: Callable[[int], DataItem] | Iterator[DataItem]
    count: int | None
    """Exact where items are got by position; otherwise a guide, if there is one."""
    files: Sequence[Path] = ()
    fill: Mapping[str, int] = field(default_factory=dict)
    """For the inputs whose last axis may be lengthened to form a batch, the value to add."""
    kind: DataKind = "arrays"
    resolved: Mapping[str, Any] = field(default_factory=dict)
    """The options that the reader found in files of settings, so that a dump can do without those files."""
    class_folders: tuple[Label, ...] = ()
    """The label of each class folder, in sorted order."""
    shuffled: bool = False
    """Whether the reader has applied --shuffle itself, to keep the items of a sequence together."""


class SampleFile(NamedTuple):
    """A file that holds one item, as a folder or a list gives it."""

    path: Path
    name: str
    label: Label | None = None

    def item(self, load: Callable[[Path], Feed]) -> DataItem:
        """The item that `load` will read."""
        labels = None if self.label is None else (self.label,)
        return DataItem(files.printable(self.name), str(self.path), partial(load, self.path), labels, True)
