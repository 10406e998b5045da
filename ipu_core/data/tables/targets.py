"""From a column of targets to classes, sets of labels or numbers."""

from __future__ import annotations

import collections
import re
from typing import Mapping, NamedTuple, Sequence

import numpy as np

from ipu_core.config import InputError
from ipu_core.config.limits import check_memory
from ipu_core.data.classes import as_seen, join_spellings, loosely
from ipu_core.data.notes import some
from ipu_core.data.spelling import MISSING, WHOLE_AS_FLOAT

from .column import Column, and_others, quoted, tidy
from .numbers import Numbers, parse_numbers, refuse_text

MOST_CLASSES = 100_000
_FEW = 20  # More distinct numbers than this are unlikely to be classes.
_LEAST_SUMMED = 10
_SPLIT_WORDS = {"train": "training", "val": "validation", "test": "test"}


class Targets(NamedTuple):
    kind: str  # "class", "labels" or "number".
    values: np.ndarray  # int64 (rows,), multi-hot float32 (rows, classes), or float32 (rows,).
    classes: list[str]  # Empty for numbers.
    warnings: list[str]


def read_targets(
    column: Column,
    kind: str | None,
    classes: Sequence[object] | None = None,
    separator: str | None = None,
    numbers: Numbers | None = None,
) -> Targets:
    """`classes` fixes the names and their order. `numbers` is the column already parsed, if the caller has that.

    Without a `kind`, numbers are numbers unless they are a few whole ones, and all else is classes.
    """
    given = [tidy(str(name)) for name in classes or ()]
    repeated = [name for name, count in collections.Counter(given).items() if count > 1]
    if repeated:
        raise InputError(f"data.classes has {some(repeated)} more than once.")
    if kind is None:
        is_number = not given and not separator and _looks_numeric(column)
        kind = "labels" if separator or column.separator else "number" if is_number else "class"
    if separator and kind != "labels":
        raise InputError("data.label_separator gives a row several labels, which needs task=multilabel.")
    if kind == "number":
        if given:
            raise InputError("data.classes names classes, but this task predicts a number. Leave it out.")
        return _numbers(column, numbers or parse_numbers(column))
    if kind not in ("class", "labels"):
        raise InputError(f"This task learns from targets of the kind {kind!r}, which a column of targets cannot give.")
    return _labels(column, given, separator) if kind == "labels" else _classes(column, given)


def check_training_targets(targets: Targets, column: Column, splits: Mapping[str, np.ndarray], given: bool) -> None:
    """Refuses training rows that all have one target, and a class that they lack, unless the classes were `given`."""
    trained = targets.values[splits["train"]]
    if (trained == trained[0]).all():
        row, what = int(splits["train"][0]), "value" if targets.kind == "number" else "class"
        raise InputError(
            f"{column.cell(row)}: this and every other training row has {quoted(column[row])}. "
            f"With only one {what}, there is nothing to learn."
        )
    for split, rows in splits.items() if targets.kind == "class" and not given else ():
        unknown = ~np.isin(targets.values[rows], trained)
        if unknown.any():
            row = int(rows[unknown.argmax()])
            raise InputError(
                f"{column.cell(row)}: this {_SPLIT_WORDS[split]} row has the class {quoted(column[row])}, which no "
                f"training row has{and_others(unknown)}. To allow that, list all the classes in data.classes."
            )


def refuse_totals(targets: Targets, column: Column, rows: range) -> None:
    """A spreadsheet's row of sums would be a huge outlier, or a class of its own. `rows` are one file's."""
    values = targets.values[rows.start : rows.stop]
    if targets.kind == "class" and all(re.fullmatch(r"-?\d{1,15}", name) for name in targets.classes):
        values = np.array(targets.classes, float)[values]
    elif targets.kind != "number":
        return
    above, last = values[:-1].astype(float), float(values[-1])
    if len(above) >= _LEAST_SUMMED and abs(last) > np.abs(above).max() and abs(above.sum() / last - 1) < 1e-4:
        raise InputError(
            f"{column.cell(rows[-1])}: {quoted(column[rows[-1]])} is the sum of the cells above, so this is a row of "
            "totals. Remove it."
        )


def several_labels_warning(names: Sequence[str]) -> list[str]:
    """For classes such as `cat;dog`. A comma also occurs in plain names, so it counts only between other classes."""
    for separator in ";|,":
        parts = {name: [part.strip() for part in name.split(separator)] for name in names}
        uses = collections.Counter(part for each in parts.values() for part in set(each))
        several = [
            name
            for name, each in parts.items()
            if len(each) > 1 and (separator != "," or all(uses[part] > 1 for part in each))
        ]
        if several:
            return [
                f"Warning: each of {some(map(quoted, several), 3)} is taken for one class. If they are several labels, "
                f"use task=multilabel \"data.label_separator='{separator}'\""
            ]
    return []


def _numbers(column: Column, numbers: Numbers) -> Targets:
    values = refuse_text(numbers, lambda: column, "This task needs a number. For classes, use task=classification.")
    _refuse_missing(column, np.isnan(values), "")
    step, warnings = float(np.spacing(np.float32(np.abs(values).max()))), []
    if 0 < values.std() < 1000 * step:
        warnings.append(
            f"Warning: targets are float32, which holds those of {quoted(column.name)} only in steps of {step:g}, "
            f"against a deviation of {values.std():.3g}. Subtract a constant from the column"
        )
    return Targets("number", values.astype(np.float32), [], warnings)


def _classes(column: Column, given: list[str]) -> Targets:
    if column.separator:
        raise InputError(f"{column.cell(0)}: the cell is a list. For several labels, use task=multilabel.")
    missing = column.where(lambda value: MISSING.fullmatch(as_seen(value)) and value not in given)
    _refuse_missing(column, missing, " If that is a class, list all the classes in data.classes.")
    warnings = []
    if not given and len(column.values) > _FEW and _looks_numeric(column):
        advice = (
            f"{len(column.values):,} different numbers, each taken for a class. To predict one, use task=regression"
        )
        fractions = column.where(lambda value: not re.fullmatch(r"[-+]?\d+([.,]0+)?", value))
        if fractions.any():
            raise InputError(f"{column.cell(int(fractions.argmax()))}: the column has {advice}.")
        if len(column) < 10 * len(column.values):
            warnings.append(f"Warning: the column {quoted(column.name)} has {advice}")
    classes, numbered, joined = _settle(column, [[value] for value in column.values], given)
    values = np.array(numbered, np.int64).reshape(-1)[column.codes]
    return Targets("class", values, classes, [*warnings, *joined, *([] if given else several_labels_warning(classes))])


def _labels(column: Column, given: list[str], separator: str | None) -> Targets:
    separator = column.separator or separator
    if not separator:
        raise InputError(
            f"{column.span()}: task=multilabel needs to know what separates the labels in a cell, "
            "as in \"data.label_separator=';'\"."
        )
    missing = column.where(lambda value: value and MISSING.fullmatch(value) and value not in given)
    _refuse_missing(column, missing, " For no labels, leave the cell empty.")
    cells = [[part for part in map(tidy, value.split(separator)) if part] for value in column.values]
    classes, numbered, warnings = _settle(column, cells, given)
    check_memory(4 * len(column) * len(classes), f"{len(column):,} rows of {len(classes):,} labels", "Use fewer.")
    table = np.zeros((len(cells), len(classes)), np.float32)
    for code, numbers in enumerate(numbered):
        table[code, numbers] = 1
    return Targets("labels", table[column.codes], classes, warnings)


def _settle(column: Column, cells: list[list[str]], given: list[str]) -> tuple[list[str], list[list[int]], list[str]]:
    """From the names in each distinct cell: the classes, their numbers in each of those cells, and warnings."""

    def place(name: str) -> str:
        codes = [code for code, cell in enumerate(cells) if name in (spelled[each] for each in cell)]
        return column.cell(int(np.isin(column.codes, codes).argmax()))

    listed, written = set(given), {name for cell in cells for name in cell}
    if len(written) > MOST_CLASSES:
        raise InputError(f"{column.span()} has {len(written):,} classes. The limit is {MOST_CLASSES:,}.")
    whole = {name: name if name in listed else _without_zeros(name) for name in written}
    joined, warnings = join_spellings(set(whole.values()), given)
    truths = {name.lower(): name for name in (*sorted(joined.values()), *given) if name.lower() in ("true", "false")}
    spelled = {name: joined[whole[name]] for name in written}
    spelled = {name: each if each in listed else truths.get(each.lower(), each) for name, each in spelled.items()}
    found = sorted(set(spelled.values()))
    for name in found:
        if re.search(r"\\[nr]", name) and any(re.search("[\r\n]", each) for each in written if spelled[each] == name):
            raise InputError(f"{place(name)}: the cell runs over several lines, so a closing quote may be missing.")
        if given and name not in listed:
            raise InputError(f"{place(name)}: {quoted(name)} is not among the classes, which are {some(given, 20)}.")
    spellings: dict[str, str] = {}
    for name in () if given else found:
        other = spellings.setdefault(loosely(name), name)
        if other != name:
            raise InputError(
                f"{place(name)}: {quoted(name)} is nearly the same as {quoted(other)} in {place(other)}. Give each "
                "class one spelling, or if they are different classes, list them all in data.classes."
            )
    if len(given or found) < 2:
        having = f"only one class, {quoted(found[0])}" if found else "no labels"
        raise InputError(f"{column.span()} has {having}. A model needs two or more to tell apart.")
    classes = given or (sorted(found, key=int) if all(re.fullmatch(r"-?\d{1,99}", name) for name in found) else found)
    numbers = {name: number for number, name in enumerate(classes)}
    return classes, [[numbers[spelled[name]] for name in cell] for cell in cells], warnings


def _without_zeros(name: str) -> str:
    whole = WHOLE_AS_FLOAT.fullmatch(name)
    return whole[1] if whole else name


def _refuse_missing(column: Column, missing: np.ndarray, advice: str) -> None:
    if missing.any():
        row = int(missing.argmax())
        written = f", as {quoted(column[row])} says" if column[row] else ""
        raise InputError(
            f"{column.cell(row)}: the target is missing{written}{and_others(missing)}. Fill it in, or remove the row."
            + (advice if column[row] else "")
        )


def _looks_numeric(column: Column) -> bool:
    values, is_text = parse_numbers(column, lambda written: written)
    values = values[np.isfinite(values)]
    return not is_text.any() and (len(column.values) > _FEW or bool((values % 1).any()))
