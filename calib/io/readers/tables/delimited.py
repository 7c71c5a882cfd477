"""CSV and TSV files, as programs and spreadsheets save them."""

import csv
import re
from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import suppress
from itertools import islice
from pathlib import Path
from typing import Any, NamedTuple

from calib.core.errors import CalibError
from calib.io.readers import files, limits
from calib.io.readers.tables.numbers import NumberStyle, is_number
from calib.io.readers.tables.table import DataTable

_SEPARATORS = "\t;,|"
"""In the order of trust: commas also stand within numbers and sentences."""
_HEAD_ROWS = 200
"""How many rows are looked at to learn a file's form."""
_TITLE_ROWS = 30
"""The most rows above a header."""
_MISSING = re.compile(r"n/?a|null|none|\?|#(n/a|\S+[!?])", re.IGNORECASE)
"""What programs and spreadsheets write in place of a number."""
_TOTAL = re.compile(r"(grand )?totals?:?|sum:?", re.IGNORECASE)


class CsvRow(NamedTuple):
    """A row that is not empty, with its cells stripped."""

    line: int
    cells: list[str]


class DelimitedTable(DataTable):
    """Its cells are text. `wanted` are the names that the user gave for columns."""

    def __init__(self, path: Path, wanted: Sequence[str]) -> None:
        csv.field_size_limit(max(csv.field_size_limit(), limits.LINE_CHARACTERS))
        self.path, self._wanted = path, {name.casefold() for name in wanted if not name.isdecimal()}
        self._by_number = len(self._wanted) < len(set(wanted))
        self._separator = self._find_separator()
        self._quoted = self._separator != "\t" or self._quotes_are_markup()
        head = list(islice(self._read(self._separator, self._quoted), _HEAD_ROWS))
        if not head:
            raise CalibError(f"there are no samples in {path}")
        self._width = _usual_width(head)[0]
        full = [row for row in head if len(row.cells) == self._width]
        self.numeric = {column for column in range(self._width) if _holds_numbers(full, column)}
        header = self._find_header(head)
        self._first_line = header.line + 1 if header else self._first_line_without_header(head)
        body = [row for row in full if row.line >= self._first_line]
        self.has_header = header is not None
        if header:
            self.names = header.cells + [""] * (self._width - len(header.cells))
            self._refuse_second_header(header, body)
        else:
            self.names = [str(at + 1) if any(row.cells[at] for row in body) else "" for at in range(self._width)]
        self._style = NumberStyle(row.cells[at] for row in body for at in self.numeric)

    def rows(self, columns: Sequence[int]) -> Iterator[tuple[str, list[Any]]]:
        used = max((at + 1 for at, name in enumerate(self.names) if name), default=1)
        last = None
        for row in self._read(self._separator, self._quoted):
            if row.line < self._first_line:
                continue
            if len(row.cells) < used or any(row.cells[len(self.names) :]):
                raise CalibError(
                    f"{self.path}, line {row.line} has {len(row.cells)} cell(s), but the table has {used} column(s). "
                    f"Remove the line if it is no row, or put quotes around any text that holds {self._separator!r}"
                )
            last = row
            yield f"line {row.line}", [row.cells[column] if column < len(row.cells) else "" for column in columns]
        if last and self.numeric and _TOTAL.fullmatch(last.cells[0]):
            raise CalibError(f"{self.path}, line {last.line} is a row of totals, not a sample: remove it")

    def number(self, cell: Any, column: int, where: str) -> Any:
        return self._style.read(cell, f"{where}: the column {self.names[column]!r}")

    def _read(self, separator: str, quoted: bool) -> Iterator[CsvRow]:
        quoting: Any = csv.QUOTE_MINIMAL if quoted else csv.QUOTE_NONE
        lines = files.raw_lines(self.path)
        reader = csv.reader(lines, delimiter=separator, quoting=quoting, skipinitialspace=True, strict=True)
        line = 1
        try:
            for cells in reader:
                if any(stripped := [cell.strip() for cell in cells]):
                    yield CsvRow(line, stripped)
                line = reader.line_num + 1
        except csv.Error as error:
            raise _BadQuotesError(
                f"{self.path}, line {line} has a quote that is not closed at the end of its cell. "
                'Within a quoted cell, write a quote twice: ""'
            ) from error

    def _find_separator(self) -> str:
        """That which shows the wanted names in a row, or else that which gives the most rows of one width."""
        scores = {}
        for separator in _SEPARATORS:
            head: list[CsvRow] = []
            with suppress(_BadQuotesError):
                head.extend(islice(self._read(separator, quoted=separator != "\t"), _HEAD_ROWS))
            width, rows = _usual_width(head) if head else (1, 0)
            named = any(self._names_columns(row) for row in head[:_TITLE_ROWS])
            if named or (width > 1 and 2 * rows > len(head)):
                scores[separator] = named, rows if width > 1 else 0
        usual = "\t" if ".tsv" in files.suffix(self.path) else ","
        best = max(scores, key=lambda separator: scores[separator], default=usual)
        # A header of one cell is a single column, whatever the rows below it hold.
        first = next(self._read(best, quoted=False), None)
        return usual if first and len(first.cells) == 1 and self._names_columns(first) else best

    def _quotes_are_markup(self) -> bool:
        """Spreadsheets quote the cells of a TSV file, but most programs leave a text's own quotes as they are."""
        try:
            # In a file of the second kind, a lone quote would swallow the tabs and rows up to the next one.
            return not any("\t" in cell and "\n" in cell for row in self._read("\t", True) for cell in row.cells)
        except _BadQuotesError:
            return False

    def _names_columns(self, row: CsvRow) -> bool:
        """Whether a row has every wanted name. With none given, it must have the usual name for text."""
        return (self._wanted or {"text"}) <= {cell.strip('"').casefold() for cell in row.cells}

    def _is_data(self, row: CsvRow) -> bool:
        cells = [row.cells[column] for column in self.numeric] if len(row.cells) == self._width else []
        return any(map(is_number, cells)) or (bool(cells) and all(map(_MISSING.fullmatch, cells)))

    def _find_header(self, head: list[CsvRow]) -> CsvRow | None:
        """The row that has the wanted names, or else that which has words above the first numbers."""
        top = head[:_TITLE_ROWS]
        if named := next((row for row in top if self._names_columns(row)), None):
            return named
        if not self.numeric:
            if self._by_number:
                return None
            if self._wanted:
                return next(row for row in head if len(row.cells) == self._width)
            raise CalibError(
                f"{self.path} has no numbers, so it does not show whether its first row is a header. "
                "Give --field the name of the column to read, or its number from 1 if there is no header"
            )
        if _is_numbered_header(head):
            return head[0]
        words: list[CsvRow] = []
        for row, following in zip(top, [*head[1:], None], strict=False):
            if not self._is_data(row):
                if all(column < len(row.cells) and row.cells[column] for column in self.numeric - {0} or {0}):
                    words.append(row)
            # Details of an export, such as "Rows,500", are set off from the table below by an empty line.
            elif not following or following.line == row.line + 1 or self._is_data(following):
                break
        words = [row for row in words if len(row.cells) >= self._width - 1]
        # Of two such rows with no gap, the first is taken so that the second is refused: either may hold the names.
        return words[-2] if len(words) > 1 and words[-2].line + 1 == words[-1].line else words[-1] if words else None

    def _first_line_without_header(self, head: list[CsvRow]) -> int:
        """Only a title is passed over: a lone cell that is no number."""
        rows = (row for row in head if self._width == 1 or any(row.cells[1:]) or is_number(row.cells[0]))
        return next(rows, head[0]).line

    def _refuse_second_header(self, header: CsvRow, body: list[CsvRow]) -> None:
        if body and self.numeric and not self._is_data(body[0]) and any(body[0].cells[at] for at in self.numeric):
            raise CalibError(
                f"{self.path}, line {body[0].line} has no numbers where the rows below it do, like the header on line "
                f"{header.line}. Keep one row of names, and remove any row of units or groups"
            )


class _BadQuotesError(CalibError):
    """Tells a separator or a way of quoting that does not fit from any other fault in the file."""


def _usual_width(rows: list[CsvRow]) -> tuple[int, int]:
    """The most common number of cells, and how many rows have it. Later rows win a tie, as titles come first."""
    return Counter(len(row.cells) for row in reversed(rows)).most_common(1)[0]


def _holds_numbers(rows: list[CsvRow], column: int) -> bool:
    """Whether most cells are numbers from the first number on. What lies above it may be titles and a header."""
    found = [is_number(row.cells[column]) for row in rows if row.cells[column]]
    start = found.index(True) if True in found[: _TITLE_ROWS + 1] else 0
    return 2 * sum(found[start:]) > len(found[start:]) and (start <= 2 or 2 * sum(found) >= len(found))


def _is_numbered_header(head: list[CsvRow]) -> bool:
    """Whether the first row is the 0, 1, 2... that pandas writes for an array's columns, above rows of fractions."""
    names = head[0].cells[1:] if not head[0].cells[0] else head[0].cells
    if len(names) < 2 or names != [str(number) for number in range(len(names))]:
        return False
    return not head[0].cells[0] or len(names) > 4 or any("." in row.cells[0] for row in head[1:])
