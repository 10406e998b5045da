"""Opening a CSV, TSV, JSON lines or Parquet file, and reading it whole or in batches."""

from __future__ import annotations

import collections
import contextlib
import functools
import os
from pathlib import Path
from typing import Any, Iterator, Sequence

from ipu_core.config import InputError
from ipu_core.config.errors import nearest
from ipu_core.config.limits import check_memory
from ipu_core.config.printing import printable
from ipu_core.data.notes import some

from .column import quoted, tidy
from .delimited import Delimited
from .headings import heading_key
from .numbers import COMMA, POINT, marks_shown
from .records import JsonLines, Parquet
from .rows import Part, Rows, as_text, joined

MOST_BYTES, MOST_CELLS = 16 * 2**30, 10**9  # Of a file that is read whole.

_JSON_LINES, _PARQUET = (".jsonl", ".ndjson", ".json"), (".parquet", ".pq")
_NOT_TEXT = (".xlsx", ".xls", ".ods", ".gz", ".zip", ".bz2", ".xz", ".feather", ".pkl", ".npy", ".npz")
_CELLS_FOR_THE_MARK = 200


class TableFile:
    """`wanted` names columns by which the header is known, below any title. `decimal` is "point" or "comma".

    `had_commas` says that a run's own table had decimal commas, which then hold for a file that shows no mark.
    """

    def __init__(
        self,
        path: str | os.PathLike[str],
        wanted: Sequence[str] = (),
        decimal: str | None = None,
        had_commas: bool = False,
    ) -> None:
        self._had_commas = had_commas
        self.path = Path(os.path.expanduser(path))
        self.name, self._given_decimal, suffix = printable(self.path), decimal, self.path.suffix.lower()
        if not os.path.isfile(self.path):
            fault = "is not a file" if os.path.exists(self.path) else "does not exist"
            raise InputError(f"{self.name} {fault}. Give a CSV, TSV, JSON lines or Parquet file.")
        if suffix in _NOT_TEXT:
            raise InputError(f"{self.name} is a {suffix} file. Save or unpack it as CSV, TSV, JSON lines or Parquet.")
        self._format: Any
        with self._reading():
            if suffix in (*_JSON_LINES, *_PARQUET):
                self._format = (Parquet if suffix in _PARQUET else JsonLines)(self.path)
            else:
                self._format = Delimited(self.path, wanted)
        self.names: list[str] = self._format.names
        self.unnamed: Sequence[int] = self._format.unnamed  # Columns without a heading, which are not read. From 1.
        self._exact, self._by_key = set(self.names), collections.defaultdict(list)
        for name in self.names:
            self._by_key[heading_key(name)].append(name)

    def find(self, name: str) -> str | None:
        """The heading that is `name`, or else the only one that differs from it just in case and spaces."""
        alike = [tidy(name)] if tidy(name) in self._exact else self._by_key.get(heading_key(name), [])
        return alike[0] if len(alike) == 1 else None

    def require(self, names: Sequence[str], why: str) -> list[str]:
        """Their headings. `why` follows their names in the message, as in "which data.target names"."""
        found, exact = [self.find(name) for name in names], self._exact.intersection(names)
        missing = [name for name, each in zip(names, found) if each is None or (each != name and each in exact)]
        if missing:
            close = nearest(missing[0], self._by_key)
            hint = f" Did you mean {quoted(self._by_key[close][0])}?" if close and len(missing) == 1 else ""
            raise InputError(
                f"{self._format.header_place} has no column {some(map(quoted, missing), 10)}, {why}.{hint} "
                f"Its columns are {some(map(quoted, self.names), 40)}."
            )
        return [each for each in found if each is not None]

    def batches(self, at_once: bool = False) -> Iterator[Rows]:
        """A few MiB at a time. With `at_once`, a CSV file may come as one batch, which is quicker."""
        source = self._format.batches(at_once) if isinstance(self._format, Delimited) else self._format.batches()
        with self._reading(), contextlib.closing(source) as batches:
            for table, numbers in batches:
                yield Rows([Part(self, table, numbers)])

    def read(self, columns: Sequence[str] | None = None) -> Rows:
        """Every row, of which there is at least one. `columns` are headings, and None keeps all."""
        size = self.path.stat().st_size
        if size > MOST_BYTES:
            raise InputError(f"{self.name} has {size / 2**30:,.1f} GiB. The limit is {MOST_BYTES >> 30} GiB.")
        self._check_cells(getattr(self._format, "row_count", 0) * len(columns or self.names))
        if columns is None and isinstance(self._format, Delimited):
            check_memory(size, self.name, "Use fewer rows.")
        parts, cells = [], 0
        at_once = columns is None and size < 2 * MOST_CELLS  # A larger file may pass the limit, and is stopped there.
        for (part,) in (rows.parts for rows in self.batches(at_once)):
            parts.append(part if columns is None else part._replace(table=part.table.select(list(columns))))
            cells += len(part.table) * parts[-1].table.num_columns
            self._check_cells(cells)
        if not parts:
            raise InputError(f"{self._format.header_place} has headings, but there are no rows below them.")
        return Rows([joined(parts)])

    def decimal_mark(self, heading: str, written: str) -> str | None:
        """For a number such as 1,234 that holds the mark `written`: as given, or as the file's first rows show."""
        own, anywhere = self._marks.get(heading, set()), set().union(*self._marks.values())
        if len(own) == 1:
            return next(iter(own))
        if self._decimal or len(anywhere) != 1:
            return self._decimal
        # Between commas, a cell such as "1,2" may be a list, and is no reason to take 1.234 for a thousand.
        return POINT if written == POINT and self._format.delimiter in (",", None) else next(iter(anywhere))

    def may_group_with_points(self) -> bool:
        """Whether 1.234 could be more than a thousand here."""
        is_delimited = self._format.delimiter not in (",", None)
        return self._decimal == COMMA or (is_delimited and any(COMMA in each for each in self._marks.values()))

    @property
    def _decimal(self) -> str | None:
        is_as_before = self._had_commas and not self._given_decimal and not any(self._marks.values())
        return COMMA if is_as_before else self._given_decimal

    @functools.cached_property
    def _marks(self) -> dict[str, set[str]]:
        with contextlib.closing(self._format.batches()) as batches:
            table = next(batches)[0]
        texts = {name: as_text(table[name]) for name in table.schema.names}
        return {
            name: marks_shown(tidy(cell) for cell in text.unique()[:_CELLS_FOR_THE_MARK].to_pylist() if cell)
            for name, text in texts.items()
            if text is not None
        }

    def _check_cells(self, cells: int) -> None:
        if cells > MOST_CELLS:
            raise InputError(f"{self.name} has more than {MOST_CELLS:,} cells, which is the limit.")

    @contextlib.contextmanager
    def _reading(self) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            raise InputError(f"Cannot read {self.name}: {error.strerror or error}.") from error
