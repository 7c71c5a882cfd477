"""Parquet files, read a few rows at a time."""

from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

from calib.core.errors import CalibError, needs_extra
from calib.io.readers import files
from calib.io.readers.tables.table import DataTable

_BATCH_ROWS = 64


class ParquetTable(DataTable):
    """Its cells are Python values: numbers, text, lists and dicts."""

    has_lists = True

    def __init__(self, path: Path) -> None:
        with needs_extra("parquet"):
            from pyarrow import parquet, types  # type: ignore[import-untyped]
        self.path, self._watch = path, files.ChangeWatch(path)
        with files.reading(path, "a Parquet file"):
            self._file = parquet.ParquetFile(path, buffer_size=1 << 16, pre_buffer=False)
            schema = self._file.schema_arrow
        # pandas saves an unnamed index under such a name.
        self.names = ["" if name.startswith("__index_level_") else name for name in schema.names]
        self.numeric = set()
        for column, kind in enumerate(schema.types):
            while hasattr(kind, "value_type"):
                kind = kind.value_type
            if types.is_integer(kind) or types.is_floating(kind) or types.is_boolean(kind):
                self.numeric.add(column)

    def rows(self, columns: Sequence[int]) -> Iterator[tuple[str, list[Any]]]:
        stored = self._file.schema_arrow.names
        names = [stored[column] for column in columns]
        number = 0
        with files.reading(self.path, "a Parquet file"):
            for batch in self._file.iter_batches(_BATCH_ROWS, columns=list(dict.fromkeys(names)), use_threads=False):
                self._watch.check()
                for row in batch.to_pylist():
                    yield f"row {number}", [row[name] for name in names]
                    number += 1

    def number(self, cell: Any, column: int, where: str) -> Any:
        if cell is None or column not in self.numeric:
            held = "null" if cell is None else f"a {type(cell).__name__}"
            raise CalibError(f"{where}: the column {self.names[column]!r} holds {held}, not a number")
        return cell
