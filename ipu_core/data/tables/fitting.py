"""Deciding, from the training rows alone, what each column is and how it is encoded."""

from __future__ import annotations

import concurrent.futures
import re
from typing import Collection, NamedTuple, Sequence

import numpy as np
import pyarrow as pa

from ipu_core.config import InputError
from ipu_core.config.limits import check_memory
from ipu_core.data.notes import some

from .column import Column, quoted
from .encoding import UNKNOWN, Category, Cells, Encoding, Number, as_categories
from .labelled import Labelled
from .numbers import Numbers, refuse_text
from .rows import Rows

MOST_CATEGORIES, MOST_INPUTS = 1000, 100_000

_LEAST_ROWS_OF_A_CATEGORY = 2
_FEW = 20
_FIRST_ROWS = 500
_MOST_THREADS = 8
_NAMES_AN_IDENTIFIER = re.compile(r"(?i:(^|[\W_])(id|uuid|guid)$|^id[\W_]|^(index|idx|row|unnamed: \d+)$)|[a-z]I[Dd]$")


class Fitted(NamedTuple):
    encoding: Encoding
    cells: Cells
    notes: list[str]


class _FittedColumn(NamedTuple):
    input: Number | Category | None  # None if it tells no training rows apart.
    cells: np.ndarray
    is_identifier: bool
    notes: list[str]


def fit_columns(table: Labelled, categorical: Collection[str]) -> Fitted:
    """`categorical` are headings whose cells are categories, even if they are numbers."""
    assert table.targets
    rows, train, head = table.rows, table.splits["train"], table.rows.head(_FIRST_ROWS)
    check_memory(8 * len(rows) * len(table.inputs), "The table's cells", "Use fewer rows or columns.")
    values = np.empty((len(table.inputs), len(rows)))  # What is never written takes no memory.
    numbers: list[Number] = []
    categories, codes, notes, unused, identifiers = [], [], [], [], []

    def fit(name: str) -> _FittedColumn:
        return _fit_column(rows, name, train, name in categorical or _starts_with_words(head, name, train))

    # pyarrow and NumPy let other threads run.
    with concurrent.futures.ThreadPoolExecutor(min(pa.cpu_count(), _MOST_THREADS)) as pool:
        for name, column in zip(table.inputs, pool.map(fit, table.inputs)):
            notes += column.notes
            identifiers += [name] if column.is_identifier else []
            if isinstance(column.input, Number):
                values[len(numbers)] = column.cells
                numbers.append(column.input)
            elif column.input:
                codes.append(column.cells)
                categories.append(column.input)
            else:
                unused.append(name)
    encoding = Encoding(numbers, categories, table.targets.kind, table.targets.classes)
    _check_width(encoding, rows, unused)
    cells = Cells(values[: len(numbers)], np.array(codes, np.int16).reshape(len(codes), len(rows)))
    return Fitted(encoding, cells, [*notes, *_describe_doubtful(unused, identifiers)])


def _fit_column(rows: Rows, name: str, train: np.ndarray, is_categorical: bool) -> _FittedColumn:
    notes: list[str] = []
    values = None if is_categorical else _as_numbers(rows, name, train, notes)
    if values is not None:
        trained = values[train]
        return _FittedColumn(_fit_number(name, trained), values, _numbers_identify(name, trained), notes)
    column = as_categories(rows.column(name))
    counts = np.bincount(column.codes[train], minlength=len(column.values))
    category, is_identifier = _fit_category(column, counts), _categories_identify(column, counts)
    codes = category.codes(column) if category else np.empty(0)
    notes += [] if is_identifier else _describe_unknown(name, codes == UNKNOWN)
    return _FittedColumn(category, codes, is_identifier, notes)


def _starts_with_words(head: Rows, name: str, train: np.ndarray) -> bool:
    """Whether the first rows settle what `_as_numbers` would find only by parsing every word."""
    first = train[: np.searchsorted(train, len(head))]
    try:
        worded = first[head.numbers(name).is_text[first]]
    except InputError:  # A decimal mark that only later rows show.
        return False
    return len(worded) > _FEW and len(np.unique(head.column(name).codes[worded])) > _FEW


def _as_numbers(rows: Rows, name: str, train: np.ndarray, notes: list[str]) -> np.ndarray | None:
    """None for a column of categories. One of many numbers and a few words is refused, as those are likely slips."""
    found = rows.numbers(name)
    if found.is_text.any() and found.is_text[train].any():
        column = rows.column(name)
        worded = train[found.is_text[train]]
        if len(np.unique(column.codes[worded])) > _FEW or not _has_many_numbers(found, train):
            if np.isfinite(found.values[train]).sum() > len(worded):
                notes.append(
                    f"Warning: {column.cell(int(worded[0]))}: {quoted(column[int(worded[0])])} is not a number, so "
                    "the column's numbers are taken for categories. If they are, name it in data.categorical"
                )
            return None
    advice = "Mend or empty the cell, or name the column in data.categorical or data.ignore."
    return refuse_text(found, lambda: rows.column(name), advice)


def _has_many_numbers(found: Numbers, train: np.ndarray) -> bool:
    values = found.values[train]
    return len(np.unique(values[np.isfinite(values)])) > _FEW


def _fit_number(name: str, values: np.ndarray) -> Number | None:
    """None if every row is alike."""
    present = values[~np.isnan(values)]
    varies, has_gaps = len(present) and present.min() < present.max(), 0 < len(present) < len(values)
    if not varies and not has_gaps:
        return None
    return Number(name, float(present.mean()), float(varies and present.std()) or 1.0, has_gaps)


def _fit_category(column: Column, counts: np.ndarray) -> Category | None:
    """The commonest values, in sorted order. None if they tell no training rows apart."""
    common = np.flatnonzero(counts >= _LEAST_ROWS_OF_A_CATEGORY).tolist()
    kept = sorted(common, key=lambda code: (-counts[code], column.values[code]))[:MOST_CATEGORIES]
    if not kept or np.count_nonzero(counts) == 1:
        return None
    return Category(column.name, sorted(column.values[code] for code in kept))


def _numbers_identify(name: str, values: np.ndarray) -> bool:
    """Whole numbers that are named like an identifier, count upwards, or lie too close to all differ by chance."""
    first = values[:_FIRST_ROWS]
    distinct = len(np.unique(first))
    if distinct <= _FEW or (first % 1 != 0).any():
        return False
    if _NAMES_AN_IDENTIFIER.search(name):
        return True
    if distinct < len(first) or len(np.unique(values)) < len(values):
        return False
    return bool((np.diff(values) > 0).all() or len(values) ** 2 > 10 * np.ptp(values))


def _categories_identify(column: Column, counts: np.ndarray) -> bool:
    filled = counts[[bool(value) for value in column.values]]
    distinct = np.count_nonzero(filled)
    return bool(distinct > _FEW and (2 * distinct > filled.sum() or _NAMES_AN_IDENTIFIER.search(column.name)))


def _check_width(encoding: Encoding, rows: Rows, unused: Sequence[str]) -> None:
    file = rows.parts[0].file.name
    if not encoding.width:
        why = f" The training values are all equal, or all different, in {some(map(quoted, unused))}." if unused else ""
        raise InputError(f"{file} has no column to learn from, beside the target and those that are left out.{why}")
    if encoding.width > MOST_INPUTS:
        raise InputError(
            f"The columns of {file} would make {encoding.width:,} inputs, with one for each category. The limit is "
            f"{MOST_INPUTS:,}. Leave some out with data.ignore."
        )


def _describe_unknown(name: str, unknown: np.ndarray) -> list[str]:
    count = int(unknown.sum())
    if not count:
        return []
    start = "Warning: in" if 2 * count > len(unknown) else "In"
    return [f"{start} {quoted(name)}, {count:,} of {len(unknown):,} rows have a rare or unseen category"]


def _describe_doubtful(unused: Sequence[str], identifiers: Sequence[str]) -> list[str]:
    notes = [f"Not used, as training values are all equal or all different: {some(map(quoted, unused))}"] * bool(unused)
    return notes + [
        f"Warning: the column {quoted(name)} looks like an identifier, which says nothing of a new row and may give "
        "the target away. Leave it out with data.ignore"
        for name in identifiers[:_FEW]
    ]
