"""What CSV, TSV and Parquet files have in common."""

from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from functools import cached_property
from pathlib import Path
from typing import Any

from calib.core.conform import listing
from calib.core.errors import CalibError
from calib.core.labels import Label
from calib.io.readers import labels


class DataTable(ABC):
    """An opened table. A column is known by its position."""

    path: Path
    names: list[str]
    """Of each column. Without a header they are "1", "2" and so on; a column with no use has ""."""
    numeric: set[int]
    """The columns that hold numbers, going by the first rows or the declared types."""
    has_header = True
    has_lists = False
    """Whether a cell can hold a whole array."""

    @abstractmethod
    def rows(self, columns: Sequence[int]) -> Iterator[tuple[str, list[Any]]]:
        """A name such as "line 7" for each row, and its cells in `columns`."""

    @abstractmethod
    def number(self, cell: Any, column: int, where: str) -> Any:
        """A cell as a number, or as a list of them."""

    def label(self, cell: Any, column: int, where: str) -> tuple[Label]:
        """A cell as the labels of one row."""
        is_number = column in self.numeric and isinstance(cell, str) and cell
        return (labels.as_label(self.number(cell, column, where) if is_number else cell, where),)

    def named(self, name: str) -> list[int]:
        """The columns of this name. Case matters only if it tells columns apart."""
        alike = self._by_folded_name.get(name.casefold(), [])
        return [column for column in alike if self.names[column] == name] or alike

    @cached_property
    def _by_folded_name(self) -> dict[str, list[int]]:
        columns: dict[str, list[int]] = {}
        for column, name in enumerate(self.names):
            columns.setdefault(name.casefold(), []).append(column)
        return columns

    def find(self, name: str, flag: str) -> int:
        """The column that a flag gives by its name, or by its number from 1."""
        found = self.named(name)
        if len(found) > 1:
            raise CalibError(f"{self.path} has {len(found)} columns named {name!r}: give {flag} the number of one")
        if not found and not (name.isdecimal() and 1 <= int(name) <= len(self.names)):
            raise CalibError(f"{flag} names the column {name!r}, but {self.path} has {self.listing()}")
        return found[0] if found else int(name) - 1

    def label_column(self, name: str | None) -> list[int]:
        """The column of --labels, if that was given."""
        return [self.find(name, "--labels")] if name else []

    def fields(self, field: str, label: list[int]) -> list[int]:
        """The columns of --field, which are parted by commas unless one column has that whole name."""
        names = [field] if self.named(field) else field.split(",")
        columns = [self.find(name.strip(), "--field") for name in names]
        if label and label[0] in columns:
            raise CalibError(f"--field and --labels both name the column {self.names[label[0]]!r}")
        return columns

    def listing(self) -> str:
        """The columns, for a message."""
        return f"the columns {listing([name for name in self.names if name])}"
