"""CSV and TSV files, as a spreadsheet or a script saved them."""

from __future__ import annotations

import codecs
import collections
import contextlib
import csv
import io
import itertools
import os
from pathlib import Path
from typing import Any, Generator, Iterator, Sequence

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.csv

from ipu_core.config import InputError
from ipu_core.config.printing import printable
from ipu_core.data.spelling import DELIMITERS, SAVE_AS_UTF8, encoding_of, filled_rows

from .column import tidy
from .headings import BLOCK_BYTES, MOST_COLUMNS, check_headings, heading_key

_MOST_TITLE_ROWS = 50
_MANY_CELLS = 1000


class Delimited:
    """Cells stay text. Rows are numbered as a spreadsheet does: from the top of the file, with the blank ones."""

    def __init__(self, path: Path, wanted: Sequence[str]) -> None:
        self._path, self._name = path, printable(path)
        with path.open("rb") as file:
            start = file.read(BLOCK_BYTES)
        self._encoding = encoding_of(start)
        try:
            text = codecs.getincrementaldecoder(self._encoding)().decode(start)
        except UnicodeError as error:
            raise InputError(f"{self._name} is not text in UTF-8 or UTF-16. {SAVE_AS_UTF8}") from error
        text = text.replace("\0", "")  # Before Python 3.11, the csv module refuses them.
        self.delimiter, self._line, header = _find_header(text, wanted, self._name)
        self.header_place = f"{self._name}, row {self._line}"
        self._header = [tidy(cell) for cell in header]
        self.names = [name for name in self._header if name]
        self.unnamed = [number + 1 for number, name in enumerate(self._header) if not name]
        check_headings(self.names, self.header_place)
        *above, first = itertools.islice(itertools.chain(io.StringIO(text, newline=""), [""]), self._line + 1)
        self._above = sum(1 for _ in csv.reader(above, delimiter=self.delimiter, skipinitialspace=True))
        # Every row may end in empty cells that the header lacks. A row of another width is mended by itself.
        self._width = len(header)
        with contextlib.suppress(csv.Error):
            cells = next(csv.reader([first], delimiter=self.delimiter), [])
            if len(header) < len(cells) <= MOST_COLUMNS and not "".join(cells[len(header) :]).strip():
                self._width = len(cells)
        self._schema = pa.schema([(str(number), pa.string()) for number in range(self._width)])

    def batches(self, at_once: bool = False) -> Generator[tuple[Any, np.ndarray], None, None]:
        """`at_once` lets it read the whole file as one batch, on all cores."""
        odd: collections.deque[tuple[int, str]] = collections.deque()

        def set_aside(row: Any) -> str:
            odd.append((row.number - self._line + self._above, row.text))
            return "skip"

        done, last_cell = self._above, None
        for table in (at_once and self._parsed_at_once()) or self._parsed(set_aside):
            aside: list[tuple[int, str]] = []
            while odd and odd[0][0] <= done + len(table) + len(aside) + 1:
                aside.append(odd.popleft())
            rows = np.arange(done + 1, done + 1 + len(table) + len(aside))
            done += len(rows)
            last_cell = (table.column(self._width - 1)[-1].as_py(), done) if len(table) else last_cell
            if aside:
                table, rows = self._with_mended(table, rows, aside)
            table, rows = self._without_blanks(table, rows)
            if len(table):
                yield self._named(table, rows), rows
        if last_cell and "\n" in last_cell[0] and last_cell[1] == done and '"' not in self._ending():
            raise InputError(f"{self._name}, row {done}: a quote opens here, and is never closed.")

    def _options(self, set_aside: Any) -> tuple[Any, Any, Any]:
        reading = pyarrow.csv.ReadOptions(
            use_threads=set_aside is None,  # With threads, pyarrow does not number the rows.
            block_size=BLOCK_BYTES,
            skip_rows=self._line,
            column_names=self._schema.names,
            encoding="utf-16" if self._encoding == "utf-16" else "utf8",
        )
        parsing = pyarrow.csv.ParseOptions(
            delimiter=self.delimiter, newlines_in_values=True, ignore_empty_lines=False, invalid_row_handler=set_aside
        )
        return reading, parsing, pyarrow.csv.ConvertOptions(column_types=self._schema)

    def _parsed_at_once(self) -> list[Any]:
        """Nothing if any row needs mending or a message."""
        if self._encoding == "utf-16":
            return []
        reading, parsing, converting = self._options(None)
        with self._path.open("rb") as stream:  # Without quotes, pyarrow can find the ends of rows far sooner.
            parsing.newlines_in_values = any(b'"' in block for block in iter(lambda: stream.read(BLOCK_BYTES), b""))
        with contextlib.suppress(pa.ArrowInvalid), pa.OSFile(os.fsencode(self._path)) as file:
            return [pyarrow.csv.read_csv(file, reading, parsing, converting)]
        return []

    def _parsed(self, set_aside: Any) -> Iterator[Any]:
        """The last is empty, so that rows set aside at the end of the file have one to join."""
        try:
            with pa.OSFile(os.fsencode(self._path)) as file:
                for batch in pyarrow.csv.open_csv(file, *self._options(set_aside)):
                    yield pa.Table.from_batches([batch])
        except (pa.ArrowInvalid, UnicodeError) as error:
            if self._has_rows():
                raise InputError(
                    f"{self._name} cannot be read: {printable(str(error)[:200])}. It must be UTF-8 or UTF-16, with "
                    f"every quote closed and no row over {BLOCK_BYTES >> 20} MiB. {SAVE_AS_UTF8}"
                ) from error
        yield self._schema.empty_table()

    def _has_rows(self) -> bool:
        """pyarrow takes a header with nothing below it for an error."""
        with self._path.open(encoding=self._encoding, errors="replace") as file:
            return any(line.strip() for line in itertools.islice(file, self._line, None))

    def _ending(self) -> str:
        with self._path.open("rb") as file:
            file.seek(max(0, self._path.stat().st_size - 256))
            return file.read().decode("latin-1").rstrip(f"\0\r\n {DELIMITERS}")[-1:]

    def _with_mended(self, table: Any, rows: np.ndarray, aside: Sequence[tuple[int, str]]) -> tuple[Any, np.ndarray]:
        """Blank lines, empty cells at the end, and a space before a quote give pyarrow another count of cells."""
        mended, width = {}, len(self._header)
        for number, text in aside:
            try:
                cells = next(csv.reader([text], delimiter=self.delimiter, skipinitialspace=True), [])
            except csv.Error as error:
                raise InputError(f"{self._name}, row {number}: {error}. A closing quote may be missing.") from error
            if "".join(cells).strip():
                if len(cells) < width or "".join(cells[width:]).strip():
                    raise self._uneven(number, len(cells))
                mended[number] = cells[:width] + [""] * (self._width - width)
        rows = np.setdiff1d(rows, [number for number, _ in aside], assume_unique=True)
        if not mended:
            return table, rows
        extra = pa.table([pa.array(cells, pa.string()) for cells in zip(*mended.values())], table.schema.names)
        rows = np.concatenate([rows, list(mended)])
        order = np.argsort(rows)
        return pa.concat_tables([table, extra]).take(order), rows[order]

    def _uneven(self, row: int, count: int) -> InputError:
        return InputError(
            f"{self._name}, row {row} has {count} cell{'s' * (count > 1)}, but the header in row {self._line} has "
            f"{len(self._header)}. Remove what is not a row of the table, and put quotes around a cell that holds "
            f"{self.delimiter!r}."
        )

    def _without_blanks(self, table: Any, rows: np.ndarray) -> tuple[Any, np.ndarray]:
        """Also without repeats of the header, which files have that were joined."""
        dropped = np.zeros(len(table), bool)
        for cells in ([""] * self._width, self._header):
            alike = np.arange(len(table))
            for number, cell in enumerate(cells):
                if len(alike):
                    column = table.column(number) if number == 0 else table.column(number).take(alike)
                    alike = alike[pc.equal(pc.utf8_trim(column, " \t\xa0\ufeff"), cell).to_numpy()]
            dropped[alike] = True
        return (table.filter(~dropped), rows[~dropped]) if dropped.any() else (table, rows)

    def _named(self, table: Any, rows: np.ndarray) -> Any:
        for number in range(len(self._header), self._width):
            filled = pc.not_equal(pc.utf8_trim_whitespace(table.column(number)), "").to_numpy()
            if filled.any():
                raise self._uneven(rows[filled.argmax()], number + 1)
        return table.select([number for number, name in enumerate(self._header) if name]).rename_columns(self.names)


def _find_header(text: str, wanted: Sequence[str], name: str) -> tuple[str, int, list[str]]:
    """The delimiter, and the line and cells of the widest row near the top that has the most of `wanted`."""
    keys, tops = set(map(heading_key, wanted)), {}
    for delimiter in DELIMITERS:
        rows: list[tuple[int, list[str]]] = []
        with contextlib.suppress(csv.Error):  # A cell too long for the csv module is past the header.
            for row in itertools.islice(filled_rows(text, delimiter), _MOST_TITLE_ROWS):
                rows.append(row)
                if len(row[1]) > MOST_COLUMNS:
                    check_headings(row[1], f"{name}, row {row[0]}")
                if len(rows) > 2 and len(row[1]) > _MANY_CELLS:
                    break
        tops[delimiter] = rows
    if not any(tops.values()):
        raise InputError(f"{name} is empty." if not text.strip(f" \r\n{DELIMITERS}") else f"{name} is not a table.")
    scores = {
        (delimiter, index): (len(keys & set(map(heading_key, cells))), len(cells), -line)
        for delimiter, rows in tops.items()
        for index, (line, cells) in enumerate(rows)
    }
    delimiter, index = max(scores, key=scores.__getitem__)
    if not scores[delimiter, index][0]:  # The first row of the usual width, by the delimiter that has the most such.
        usual = {
            each: collections.Counter(len(cells) for _, cells in rows).most_common(1)[0]
            for each, rows in tops.items()
            if rows
        }
        delimiter = max(usual, key=lambda each: (usual[each][0] > 1, usual[each][1], usual[each][0]))
        index = next(index for index, (_, cells) in enumerate(tops[delimiter]) if len(cells) >= usual[delimiter][0])
    return (delimiter, *tops[delimiter][index])
