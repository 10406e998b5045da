"""Numbers as people write them: 1,234.5 and 1.234,5, (12) for -12, true and false, and $ or % beside them."""

from __future__ import annotations

import math
import re
import unicodedata
from typing import Callable, Iterable, NamedTuple

import numpy as np

from ipu_core.config import InputError
from ipu_core.data.spelling import MISSING

from .column import Column, and_others, quoted

POINT, COMMA = "point", "comma"

_WORDS = {"true": 1.0, "false": 0.0, **dict.fromkeys(("none", "nan", "na", "n/a", "null", "?", "-", "."), math.nan)}
_INFINITE = re.compile(r"[-+]?(inf|infinity|∞)")
_UNIT = re.compile(r"([-+(]?)([$€£¥₹]?) ?(.*?) ?([$€£¥₹%]?)([-)]?)")
_FORMS = {
    mark: re.compile(
        rf"(?:(?:\d+|[1-9]\d{{0,2}}(?:[{other} '\u2019]\d{{3}})+)(?:[{own}]\d*)?|[{own}]\d+)(?:e[-+]?\d+)?", re.ASCII
    )
    for mark, own, other in ((POINT, ".", ","), (COMMA, ",", "."))
}
_AS_PYTHON = {POINT: str.maketrans("", "", ", '\u2019"), COMMA: str.maketrans(",", ".", ". '\u2019")}
_LONGEST = 400


class Numbers(NamedTuple):
    values: np.ndarray  # float64, with NaN where a cell is missing or is text.
    is_text: np.ndarray

    @property
    def unusable(self) -> np.ndarray:
        """Marks text, and what is infinite in float32."""
        with np.errstate(invalid="ignore"):
            return self.is_text | (np.abs(self.values) > np.finfo(np.float32).max)


class _Reading(NamedTuple):
    by_mark: dict[str, float]  # Its value under each decimal mark that it can have. Text has none.
    unit: str = ""


def _read(cell: str) -> _Reading:
    if MISSING.fullmatch(cell):
        return _Reading(dict.fromkeys(_FORMS, math.nan))
    text = unicodedata.normalize("NFKC", cell).lower().replace("\u2212", "-").replace("\u2013", "-")
    if text in _WORDS or _INFINITE.fullmatch(text):
        return _Reading(dict.fromkeys(_FORMS, _WORDS.get(text, math.inf)))
    parts = _UNIT.fullmatch(text) if len(text) <= _LONGEST and not re.search("[²³¹]", cell) else None
    if parts is None:
        return _Reading({})
    before, currency, digits, unit, after = parts.groups()
    if currency and not before and digits.startswith("-"):
        before, digits = "-", digits[1:]
    sign = {"": 1, "+": 1, "-": -1, "()": -1}.get(before + after)
    marks = [mark for mark, form in _FORMS.items() if sign and form.fullmatch(digits)]
    return _Reading({mark: (sign or 1) * float(digits.translate(_AS_PYTHON[mark])) for mark in marks}, currency + unit)


def marks_shown(cells: Iterable[str]) -> set[str]:
    """The decimal marks of those cells that can be read in only one way. None, if most of the cells are text."""
    readings = [_read(cell).by_mark for cell in cells]
    shown = {mark for reading in readings if len(reading) == 1 for mark in reading}
    return shown if 2 * sum(map(bool, readings)) > len(readings) else set()


def parse_numbers(column: Column, usual_mark: Callable[[str], str | None] = lambda written: None) -> Numbers:
    """A cell such as 1,234 is read as the column's others are. If they do not tell, `usual_mark` is asked.

    That gets the mark which the cell holds, and gives the decimal mark, or None if it cannot tell either.
    """
    readings = [_read(value) for value in column.values]
    shown = {mark for reading in readings if len(reading.by_mark) == 1 for mark in reading.by_mark}
    unit = next((reading.unit for reading in readings if reading.unit and reading.by_mark), "")
    is_text = np.array([not reading.by_mark or reading.unit not in ("", unit) for reading in readings], bool)
    values = np.full(len(readings), np.nan)
    for code in np.flatnonzero(~is_text).tolist():
        by_mark = readings[code].by_mark
        mark: str | None = next(iter(by_mark))
        if len(by_mark) > 1 and abs(by_mark[POINT] - by_mark[COMMA]) > 0:
            written = COMMA if "," in column.values[code] else POINT
            mark = next(iter(shown)) if len(shown) == 1 else usual_mark(written)
            if mark is None and written == COMMA:
                raise InputError(
                    f"{column.cell(int((column.codes == code).argmax()))}: {quoted(column.values[code])} could be "
                    f"{by_mark[COMMA]:g} or {by_mark[POINT]:g}, and nothing else in the file tells which. "
                    "Give the decimal mark as data.decimal=comma or point (for predict, as --decimal)."
                )
        values[code] = by_mark[mark or POINT]
    return Numbers(values[column.codes], is_text[column.codes])


def refuse_text(numbers: Numbers, column: Callable[[], Column], advice: str) -> np.ndarray:
    """The values, unless one is text or infinite. `column` is called only for the message."""
    marked = numbers.unusable
    if marked.any():
        cells, row = column(), int(marked.argmax())
        fault = "is not a number" if numbers.is_text[row] else "is infinite in float32"
        raise InputError(f"{cells.cell(row)}: {quoted(cells[row])} {fault}{and_others(marked)}. {advice}")
    return numbers.values
