"""Numbers as spreadsheets write them: with decimal commas, marks between thousands, or brackets for a minus."""

import re
from collections.abc import Iterable

from calib.core.errors import CalibError

_PLAIN = re.compile(r"[-+]?((\d+[.,]?\d*|[.,]\d+)(e[-+]?\d+)?|nan|inf(inity)?)", re.IGNORECASE)
_GROUPED = re.compile(r"[-+]?[1-9]\d{0,2}(?P<mark>[.,'\u2019\s])\d{3}((?P=mark)\d{3})*((?!(?P=mark))[.,]\d+)?")
_AMBIGUOUS = re.compile(r"[-+]?[1-9]\d{0,2}(?P<mark>[.,])\d{3}")
"""Such as 1,234, whose mark may stand before decimals or between thousands."""
_NEGATIVE = re.compile(r"\((\d.*)\)|(\d.*)-")
_BOOLEANS = {"true": 1, "false": 0}


class NumberStyle:
    """How one file writes its numbers, as far as some of its cells show that."""

    def __init__(self, cells: Iterable[str]) -> None:
        self._decimal_marks: set[str] = set()
        self._thousands_marks: set[str] = set()
        for cell in map(_with_leading_minus, cells):
            if _AMBIGUOUS.fullmatch(cell):
                continue
            if grouped := _GROUPED.fullmatch(cell):
                self._thousands_marks.add(grouped["mark"])
                cell = cell.replace(grouped["mark"], "")
            if _PLAIN.fullmatch(cell):
                self._decimal_marks.update(mark for mark in ".," if mark in cell)

    def read(self, cell: str, subject: str) -> int | float:
        """The value of a cell. `subject` starts the message if it has none, or could have two."""
        if cell.lower() in _BOOLEANS:
            return _BOOLEANS[cell.lower()]
        if not cell:
            raise CalibError(f"{subject} is empty. Fill it in, with NaN if the model takes missing values")
        text = _with_leading_minus(cell)
        if ambiguous := _AMBIGUOUS.fullmatch(text):
            if self._separates_thousands(ambiguous["mark"]):
                text = text.replace(ambiguous["mark"], "")
            elif not self._precedes_decimals(ambiguous["mark"]):
                raise CalibError(
                    f"{subject} holds {cell!r}, whose mark may part either decimals or thousands. "
                    "Save the numbers with a decimal point, and with nothing between thousands"
                )
        elif grouped := _GROUPED.fullmatch(text):
            text = text.replace(grouped["mark"], "")
        if not _PLAIN.fullmatch(text):
            raise CalibError(f"{subject} holds {cell[:80]!r}, which is not a plain number such as -1234.5")
        return int(text) if len(text) < 19 and text.lstrip("+-").isdecimal() else float(text.replace(",", "."))

    def _separates_thousands(self, mark: str) -> bool:
        # Beside decimal commas, 1.234 may still be a number that a program wrote, so a point needs direct evidence.
        shown = mark in self._thousands_marks or (mark == "," and "." in self._decimal_marks)
        return shown and mark not in self._decimal_marks

    def _precedes_decimals(self, mark: str) -> bool:
        return mark == ("," if "," in self._decimal_marks else ".") and mark not in self._thousands_marks


def is_number(cell: str) -> bool:
    """Whether a cell is meant as a number. It may still be refused, as "1.2.3" is."""
    text = _with_leading_minus(cell)
    return bool(_PLAIN.fullmatch(text) or re.fullmatch(r"[-+]?\d[\d.,'\u2019\s]*", text)) or cell.lower() in _BOOLEANS


def _with_leading_minus(cell: str) -> str:
    """Accountants write -3 as (3) or 3-, and typesetters with a longer minus."""
    negative = _NEGATIVE.fullmatch(cell)
    return f"-{negative[1] or negative[2]}" if negative else cell.replace("\u2212", "-")
