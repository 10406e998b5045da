"""JSON lines and Parquet, whose cells have types."""

from __future__ import annotations

import contextlib
import itertools
import json
import os
import re
from pathlib import Path
from typing import Any, Iterable, Iterator, Sequence

import numpy as np
import pyarrow as pa
import pyarrow.json
import pyarrow.parquet

from ipu_core.config import InputError
from ipu_core.config.printing import printable
from ipu_core.data.spelling import encoding_of

from .column import tidy
from .headings import BLOCK_BYTES, MOST_COLUMNS, check_headings

_FIRST_LINES = 1000
_CELLS_IN_A_BATCH = 2**20
_PANDAS_INDEX = re.compile(r"__index_level_\d+__")


class JsonLines:
    """A row's number is its line's. `names` are the keys of the first lines, and a later batch may have more."""

    delimiter, unnamed = None, ()

    def __init__(self, path: Path) -> None:
        self._path, self._name = path, printable(path)
        with contextlib.closing(self.batches()) as batches:
            table, rows = next(batches, (None, None))
        if table is None or rows is None:
            raise InputError(f"{self._name} is empty.")
        self.names: list[str] = table.schema.names
        self.header_place = f"{self._name}, row {rows[0]}"

    def batches(self) -> Any:
        types: dict[str, Any] = {}
        for rows, lines in self._blocks():
            table = _with_types(lines, types) if types else None
            if table is None:
                table = self._line_by_line(rows, lines, types)
                for field in table.schema:
                    if field.name not in types or not pa.types.is_null(field.type):
                        types[field.name] = field.type
            names = [tidy(name) for name in table.schema.names]
            check_headings(names, f"{self._name}, row {rows[0]} to row {rows[-1]}")
            yield table.rename_columns(names), np.array(rows)

    def _blocks(self) -> Iterator[tuple[list[int], list[str]]]:
        with self._path.open("rb") as start:
            encoding = encoding_of(start.read(2))
        rows: list[int] = []
        lines: list[str] = []
        size, most = 0, _FIRST_LINES
        try:
            with self._path.open(encoding=encoding) as file:
                for number, line in enumerate(iter(lambda: file.readline(BLOCK_BYTES), ""), start=1):
                    if len(line) == BLOCK_BYTES:
                        raise InputError(f"{self._name}, row {number} is over the limit of {BLOCK_BYTES >> 20} MiB.")
                    if not line.isspace():
                        rows.append(number)
                        lines.append(line)
                        size += len(line)
                    if size >= BLOCK_BYTES or len(rows) >= most:
                        yield rows, lines
                        rows, lines, size, most = [], [], 0, 10 * _FIRST_LINES
        except UnicodeError as error:
            raise InputError(f"{self._name} is not text in UTF-8 or UTF-16.") from error
        if rows:
            yield rows, lines

    def _line_by_line(self, rows: Sequence[int], lines: Sequence[str], known: Iterable[str]) -> Any:
        """For the first lines, and for those with a new key, another type or a fault, which pyarrow does not place."""
        records, names = [], dict.fromkeys(known)
        for number, line in zip(rows, lines):
            try:
                record = json.loads(line)
            except (ValueError, RecursionError) as error:
                record = getattr(error, "msg", "it is nested too deeply, or holds too long a number")
            if not isinstance(record, dict):
                cause = f" ({record})" if isinstance(record, str) and not line.lstrip().startswith('"') else ""
                raise InputError(
                    f"{self._name}, row {number} is not a JSON object{cause}. JSON lines has one {{...}} on each line, "
                    "with no [ ] around them and no commas between them."
                )
            records.append(record)
            names.update(dict.fromkeys(record))
            if len(names) > MOST_COLUMNS:
                check_headings(list(names), f"{self._name}, up to row {number},")
        try:
            return pa.table({name: _array([record.get(name) for record in records]) for name in names})
        except UnicodeError as error:
            raise InputError(f"{self._name}, row {rows[0]} to row {rows[-1]}: a \\u escape is no character.") from error


def _with_types(lines: Sequence[str], types: dict[str, Any]) -> Any:
    """None unless every line is an object whose keys have these types."""
    content = "".join(lines).encode()
    reading = pyarrow.json.ReadOptions(use_threads=False, block_size=len(content) + 1)
    parsing = pyarrow.json.ParseOptions(explicit_schema=pa.schema(types), unexpected_field_behavior="error")
    if all(line.startswith("{") for line in lines):
        with contextlib.suppress(pa.ArrowInvalid):
            table = pyarrow.json.read_json(pa.BufferReader(content), reading, parsing)
            return table if len(table) == len(lines) else None
    return None


def _array(cells: list[Any]) -> Any:
    """Cells of several types, and nested ones, become text."""

    def text(cell: Any) -> str | None:
        return cell if cell is None or isinstance(cell, str) else json.dumps(cell, ensure_ascii=False)

    def is_plain(values: Any) -> bool:
        kinds = set(map(type, values)) - {type(None)}
        return kinds <= {int, float} or kinds in ({str}, {bool})

    is_lists = all(cell is None or isinstance(cell, list) for cell in cells)
    if is_plain(itertools.chain.from_iterable(filter(None, cells)) if is_lists else cells):
        with contextlib.suppress(OverflowError, pa.ArrowInvalid):  # A whole number past 64 bits.
            return pa.array(cells)
    if is_lists:
        return pa.array([cell and list(map(text, cell)) for cell in cells], pa.list_(pa.string()))
    return pa.array(list(map(text, cells)), pa.string())


class Parquet:
    """Rows are numbered from 1."""

    delimiter, unnamed = None, ()

    def __init__(self, path: Path) -> None:
        self._path, self.header_place = path, printable(path)
        with self._opened() as file:
            self._stored = [name for name in file.schema_arrow.names if not _PANDAS_INDEX.fullmatch(name)]
            self.row_count: int = file.metadata.num_rows
        self.names = [tidy(name) for name in self._stored]
        check_headings(self.names, self.header_place)

    def batches(self) -> Iterator[tuple[Any, np.ndarray]]:
        done = 0
        with self._opened() as file:
            for batch in file.iter_batches(max(_CELLS_IN_A_BATCH // max(len(self.names), 16), 1024)):
                table = pa.Table.from_batches([batch]).select(self._stored).rename_columns(self.names)
                yield table, np.arange(done + 1, done + 1 + len(table))
                done += len(table)

    @contextlib.contextmanager
    def _opened(self) -> Iterator[Any]:
        try:
            with pa.OSFile(os.fsencode(self._path)) as file:
                yield pyarrow.parquet.ParquetFile(file)
        except (pa.ArrowException, OSError, UnicodeError) as error:
            raise InputError(f"{self.header_place} cannot be read as Parquet: {printable(str(error)[:200])}") from error
