"""Open a table of any format."""

from pathlib import Path

from calib.io.readers import files
from calib.io.readers.options import DataOptions
from calib.io.readers.tables.delimited import DelimitedTable
from calib.io.readers.tables.parquet import ParquetTable
from calib.io.readers.tables.table import DataTable

SUFFIXES = files.or_gzipped(".csv", ".tsv") | {".parquet"}


def open_table(path: Path, options: DataOptions) -> DataTable:
    """The table in a file. The columns that the options name help to find a CSV file's header."""
    files.check(path)
    if files.suffix(path) == ".parquet":
        return ParquetTable(path)
    named = [name.strip() for name in (options.field or "").split(",")] + [options.labels or ""]
    return DelimitedTable(path, [name for name in named if name])
