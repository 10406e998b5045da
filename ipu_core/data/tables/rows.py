"""Rows that have been read, whose columns can be taken as text or as numbers."""

from __future__ import annotations

import contextlib
import dataclasses
import re
from typing import TYPE_CHECKING, Any, NamedTuple, Sequence

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from ipu_core.config import InputError

from .column import Column, quoted
from .numbers import COMMA, POINT, Numbers, parse_numbers

if TYPE_CHECKING:
    from .files import TableFile

_LIST_SEPARATOR = "\0"
_USUAL_MISSING = ["", "NA", "N/A", "n/a", "NULL", "null", "#N/A", "?", "None"]
_GROUPED = r"^[-+]?[1-9]\d{0,2}[.,]\d{3}$"  # Its mark may be a decimal one, or stand between thousands.
_TRIAL = 64
# A space before the quote hides it from pyarrow.
_SPACED_QUOTES = re.compile(r'\s+"((?:[^"]|"")*)"\s*', re.DOTALL)


class Part(NamedTuple):
    file: TableFile
    table: Any  # A `pyarrow.Table`.
    numbers: np.ndarray  # Of its rows in the file.

    def array(self, name: str) -> Any:
        heading = name if self.table.schema.get_field_index(name) >= 0 else self.file.find(name)
        return self.table[heading] if heading else pa.chunked_array([pa.nulls(len(self.table))])

    def place(self, row: int) -> str:
        return f"{self.file.name}, row {self.numbers[row]}"


class Rows:
    """Of one file, or of several in turn. A column that a file lacks is empty there, so `require` it first."""

    def __init__(self, parts: Sequence[Part]) -> None:
        self.parts = parts
        self.names: list[str] = parts[0].table.schema.names

    def __len__(self) -> int:
        return sum(len(part.numbers) for part in self.parts)

    def __add__(self, other: Rows) -> Rows:
        return Rows([*self.parts, *other.parts])

    def head(self, count: int) -> Rows:
        """The first file's first rows."""
        file, table, numbers = self.parts[0]
        return Rows([Part(file, table.slice(0, count), numbers[:count])])

    def place(self, row: int) -> str:
        """As "FILE, row N"."""
        for part in self.parts:
            if row < len(part.numbers):
                break
            row -= len(part.numbers)
        return part.place(row)

    def cells(self, name: str) -> list[Any]:
        """As the files hold them: text from CSV, and otherwise also numbers, lists and None."""
        return [cell for part in self.parts for cell in part.array(name).to_pylist()]

    def column(self, name: str) -> Column:
        columns = [_column(part, name) for part in self.parts]
        if len(columns) == 1:
            return columns[0]
        merged = Column.of(name, (value for column in columns for value in column.values), self.place)
        starts = np.cumsum([0, *(len(column.values) for column in columns)])
        codes = np.concatenate([merged.codes[start + column.codes] for start, column in zip(starts, columns)])
        separator = next((column.separator for column in columns if column.separator), None)
        return dataclasses.replace(merged, codes=codes, separator=separator)

    def numbers(self, name: str) -> Numbers:
        each = [_numbers(part, name) for part in self.parts]
        return each[0] if len(each) == 1 else Numbers(*map(np.concatenate, zip(*each)))


def joined(parts: Sequence[Part]) -> Part:
    """One file's batches. In JSON lines, a column can come late or change its type."""
    file, tables, numbers = parts[0].file, [part.table for part in parts], [part.numbers for part in parts]
    if all(table.schema == tables[0].schema for table in tables):
        return Part(file, pa.concat_tables(tables), np.concatenate(numbers))
    columns = {}
    for name in dict.fromkeys(name for table in tables for name in table.schema.names):
        arrays = [table[name] if name in table.schema.names else pa.nulls(len(table)) for table in tables]
        try:
            pieces = [pa.table({name: array}) for array in arrays]
            columns[name] = pa.concat_tables(pieces, promote_options="permissive")[name]
        except pa.ArrowException:
            columns[name] = pa.concat_tables([pa.table({name: as_text(array)}) for array in arrays])[name]
    return Part(file, pa.table(columns), np.concatenate(numbers))


def as_text(array: Any) -> Any:
    """None if the cells are neither text, numbers, dates nor lists of those."""
    with contextlib.suppress(pa.ArrowException):
        if _is_list(array.type):
            return pc.binary_join(array.cast(pa.list_(pa.string())), _LIST_SEPARATOR)
        return array.cast(pa.string())
    return None


def _is_list(kind: Any) -> bool:
    return pa.types.is_list(kind) or pa.types.is_large_list(kind) or pa.types.is_fixed_size_list(kind)


def _column(part: Part, name: str) -> Column:
    array = part.array(name)
    text = as_text(array)
    if text is None:
        raise InputError(
            f"{part.place(0)}, column {quoted(name)}: cells of the type {array.type} are neither numbers nor text. "
            "Leave the column out with data.ignore."
        )
    encoded = text.fill_null("").cast(pa.large_string()).combine_chunks().dictionary_encode()
    values, is_list = encoded.dictionary.to_pylist(), _is_list(array.type)
    if not is_list:
        values = [_unquoted(value) if value[:1] == " " else value.rstrip("\0") for value in values]
    distinct = Column.of(name, values, part.place)
    codes = distinct.codes[encoded.indices.to_numpy()]
    return dataclasses.replace(distinct, codes=codes, separator=_LIST_SEPARATOR if is_list else None)


def _unquoted(cell: str) -> str:
    inside = _SPACED_QUOTES.fullmatch(cell)
    return inside[1].replace('""', '"') if inside else cell


def _numbers(part: Part, name: str) -> Numbers:
    array, types = part.array(name), pa.types
    if any(test(array.type) for test in (types.is_integer, types.is_floating, types.is_boolean, types.is_null)):
        values = array.cast(pa.float64(), safe=False).to_numpy()
    else:
        values = _plain_numbers(array, part.file) if types.is_string(array.type) else None
    if values is not None:
        return Numbers(values, np.zeros(len(values), bool))
    heading, column = part.file.find(name) or name, _column(part, name)
    if column.separator:
        return Numbers(np.full(len(column), np.nan), np.ones(len(column), bool))
    return parse_numbers(column, lambda written: part.file.decimal_mark(heading, written))


def _plain_numbers(text: Any, file: TableFile) -> np.ndarray | None:
    """What `parse_numbers` would give, at pyarrow's speed. None unless all cells are plain numbers with one mark."""

    def without_missing(cells: Any) -> Any:
        cells = pc.ascii_trim_whitespace(cells)
        return pc.if_else(pc.is_in(cells, pa.array(_USUAL_MISSING)), pa.scalar(None, pa.string()), cells)

    def shows(cells: Any, mark: str) -> bool:
        marked = cells.filter(pc.match_substring(cells, mark))
        return not len(marked) or not pc.all(pc.match_substring_regex(marked, _GROUPED)).as_py()

    for mark, is_clean in ((POINT, True), (POINT, False), (COMMA, False)):
        with contextlib.suppress(pa.ArrowInvalid):
            for cells in (text[:_TRIAL], text):  # pyarrow goes on to the end after a failure, and slowly.
                cells = cells if is_clean else without_missing(cells)
                values = (pc.replace_substring(cells, ",", ".") if mark == COMMA else cells).cast(pa.float64())
            if mark == POINT:
                return values.to_numpy() if not file.may_group_with_points() or shows(cells, ".") else None
            has_points = pc.any(pc.match_substring(cells, ".")).as_py()
            is_clear = pc.any(pc.match_substring(cells[:_TRIAL], ",")).as_py() and shows(cells[:_TRIAL], ",")
            return values.to_numpy() if not has_points and (is_clear or shows(cells, ",")) else None
    return None
