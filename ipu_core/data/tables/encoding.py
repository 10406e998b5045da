"""How a table's columns become a model's inputs. A run saves this, so that prediction sees what training saw."""

from __future__ import annotations

import dataclasses
import json
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple, Sequence

import numpy as np

from ipu_core.config import InputError
from ipu_core.config.rules import FLAG, POSITIVE, TEXT, list_of, number
from ipu_core.data.classes import as_seen
from ipu_core.data.spelling import MISSING, WHOLE_AS_FLOAT

from .column import Column
from .numbers import refuse_text

if TYPE_CHECKING:
    from .rows import Rows

FILE = "table.json"
UNKNOWN = -1  # The code of a category that has no input of its own.

_FORMAT = 1


class Number(NamedTuple):
    name: str
    mean: float
    deviation: float
    flags_missing: bool  # Whether a second input says that the cell is missing.


class Category(NamedTuple):
    name: str
    values: Sequence[str]  # Each has an input. A missing cell is "".

    def codes(self, column: Column) -> np.ndarray:
        """`column` is from `as_categories`."""
        known = {value: code for code, value in enumerate(self.values)}
        return np.array([known.get(value, UNKNOWN) for value in column.values], np.int16)[column.codes]


class Cells(NamedTuple):
    """A column's cells lie together, so these are (columns, rows)."""

    numbers: np.ndarray  # float64, with NaN where one is missing.
    categories: np.ndarray  # Codes.

    def take(self, rows: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """As an `Encoder` takes them."""
        return self.numbers.T[rows], self.categories.T[rows].astype(np.int64)


@dataclasses.dataclass(frozen=True)
class Encoding:
    numbers: Sequence[Number]
    categories: Sequence[Category]
    target_kind: str
    classes: Sequence[str]
    decimal_commas: bool = False  # In the training file.

    @property
    def names(self) -> list[str]:
        return [each.name for each in self.numbers] + [each.name for each in self.categories]

    @property
    def width(self) -> int:
        """The number of the model's inputs."""
        return sum(1 + each.flags_missing for each in self.numbers) + sum(len(each.values) for each in self.categories)

    def read(self, rows: Rows, refused: list[tuple[InputError, np.ndarray]] | None = None) -> Cells:
        """Given `refused`, a column with unusable cells adds its error and marks those rows there."""
        numbers = np.empty((len(self.numbers), len(rows)))
        for values, (name, *_) in zip(numbers, self.numbers):
            found = rows.numbers(name)
            values[:] = found.values
            try:
                refuse_text(found, lambda: rows.column(name), "The training rows have numbers there.")  # noqa: B023
            except InputError as error:
                if refused is None:
                    raise
                refused.append((error, found.unusable))
        categories = np.empty((len(self.categories), len(rows)), np.int16)
        for codes, category in zip(categories, self.categories):
            codes[:] = category.codes(as_categories(rows.column(category.name)))
        return Cells(numbers, categories)

    def unfamiliar(self, cells: Cells) -> np.ndarray:
        """Marks unknown categories, and missing numbers in columns that had none. Its rows follow `names`."""
        is_whole = np.array([not each.flags_missing for each in self.numbers], bool)
        return np.concatenate([np.isnan(cells.numbers) & is_whole[:, None], cells.categories == UNKNOWN])

    def to_json(self) -> bytes:
        columns = {name: [each._asdict() for each in getattr(self, name)] for name in ("numbers", "categories")}
        content = {"format": _FORMAT, "target_kind": self.target_kind, "classes": list(self.classes), **columns}
        return json.dumps({**content, "decimal_commas": self.decimal_commas}, indent=1).encode()

    @classmethod
    def saved_in(cls, folder: Path) -> Encoding:
        path = folder / FILE
        try:
            saved = json.loads(path.read_bytes())
            numbers, categories = [Number(**x) for x in saved["numbers"]], [Category(**x) for x in saved["categories"]]
            encoding = cls(numbers, categories, saved["target_kind"], saved["classes"], saved["decimal_commas"] is True)
            if saved["format"] != _FORMAT or not encoding._is_whole():
                raise ValueError("a value has the wrong type")
        except OSError as error:
            raise InputError(f"Cannot read {path}, which has the run's columns: {error.strerror}.") from error
        except (ValueError, LookupError, TypeError, RecursionError) as error:
            raise InputError(f"{path} is damaged, or from a later version: {error}") from error
        return encoding

    def _is_whole(self) -> bool:
        rules = (TEXT, number(), POSITIVE, FLAG)
        return (
            all(rule.accepts(value) for each in self.numbers for rule, value in zip(rules, each))
            and all(isinstance(text, str) for each in self.categories for text in (each.name, *each.values))
            and self.target_kind in ("class", "labels", "number")
            and list_of(TEXT).accepts(self.classes)
        )


def as_categories(column: Column) -> Column:
    """With one spelling for what programs save in several: missing cells, 2 and 2.0, true and TRUE."""

    def spelled(value: str) -> str:
        value = value if value.isascii() and value.isprintable() and "  " not in value else as_seen(value)
        whole = WHOLE_AS_FLOAT.fullmatch(value)
        if whole or MISSING.fullmatch(value):
            return whole[1] if whole else ""
        return value.lower() if value.lower() in ("true", "false") else value

    return column.renamed(spelled)
