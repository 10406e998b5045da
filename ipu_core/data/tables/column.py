"""One column of a table as text, which knows where each of its cells is."""

from __future__ import annotations

import dataclasses
import unicodedata
from typing import Callable, Iterable, Sequence

import numpy as np

from ipu_core.config.printing import printable

_LONGEST_SHOWN = 60


@dataclasses.dataclass(frozen=True)
class Column:
    name: str
    values: Sequence[str]  # The distinct cells, without the spaces around them. An empty cell is "".
    codes: np.ndarray  # Each row's index in `values`.
    place: Callable[[int], str]  # From a row's index to "FILE, row N".
    separator: str | None = None  # If the file held a list in each cell: what joins its items here.

    @classmethod
    def of(cls, name: str, cells: Iterable[str], place: Callable[[int], str]) -> Column:
        numbered: dict[str, int] = {}
        codes = [numbered.setdefault(tidy(cell), len(numbered)) for cell in cells]
        return cls(name, list(numbered), np.array(codes, np.int64), place)

    def __len__(self) -> int:
        return len(self.codes)

    def __getitem__(self, row: int) -> str:
        return self.values[self.codes[row]]

    def renamed(self, rename: Callable[[str], str]) -> Column:
        """With each value passed through `rename`. Those that become equal are merged."""
        merged = Column.of(self.name, map(rename, self.values), self.place)
        return dataclasses.replace(self, values=merged.values, codes=merged.codes[self.codes])

    def where(self, test: Callable[[str], object]) -> np.ndarray:
        """Marks the rows whose cell passes the test."""
        return np.array([bool(test(value)) for value in self.values], bool)[self.codes]

    def cell(self, row: int) -> str:
        """The start of a message about one cell."""
        return f"{self.place(row)}, column {quoted(self.name)}"

    def span(self) -> str:
        """The start of a message about the whole column."""
        first, last = self.place(0), self.place(len(self) - 1)
        same_file = first.rpartition(", ")[0] == last.rpartition(", ")[0]
        end = "" if first == last else f" to {last.rpartition(', ')[2] if same_file else last}"
        return f"{first}{end}, column {quoted(self.name)}"


def tidy(text: str) -> str:
    """One spelling, since macOS stores an accent apart from its letter and others do not."""
    return unicodedata.normalize("NFC", text).strip()


def quoted(text: str) -> str:
    return f"'{printable(text[:_LONGEST_SHOWN])}{'...' * (len(text) > _LONGEST_SHOWN)}'"


def and_others(marked: np.ndarray) -> str:
    """To end a message about the first of the marked rows."""
    count = int(marked.sum()) - 1
    return f" ({count:,} more row{'s' * (count > 1)} like it)" if count else ""
