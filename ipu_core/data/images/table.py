"""The file, label and split columns of a CSV file, as a spreadsheet or a script saved it."""

from __future__ import annotations

import csv
import itertools
import re
from pathlib import Path
from typing import NamedTuple

from ipu_core.config import InputError
from ipu_core.config.printing import printable
from ipu_core.data.notes import some
from ipu_core.data.spelling import DELIMITERS, SAVE_AS_UTF8, encoding_of, filled_rows

from .listing import has_picture_extension

_MOST_TITLE_ROWS = 20
# Headings, without case, spaces or punctuation. The first pattern that fits any column decides.
_HEADINGS = {
    "file": (
        r"(image|img|photo|picture)?(files?|filename|filepath|fname|path)|(image|img|photo|picture)(s|name)?",
        r"(image|img|photo|file)id",
        r"name|id",
    ),
    "label": (
        r"(labels?|class|category|target)(name)?",
        r"(label|class|category)(id|index)",
        r"tags|classes|categories|targets|value",
    ),
    "split": (r"split|set|subset|partition",),
}


class Row(NamedTuple):
    line: int
    file: str
    label: str
    split: str | None  # None if there is no such column.
    overflows: bool  # It has more cells than there are headings.


def read_table(path: Path, file_column: str | None, label_column: str | None) -> tuple[dict[str, str], list[Row]]:
    """The headings of the columns that are used, by their role, and the rows."""
    text = _read_text(path)
    chosen = {"file": file_column, "label": label_column, "split": None}
    try:
        delimiter, header_line, header, columns = _find_header(text, chosen, path)
        filled = list(filled_rows(text, delimiter))
    except csv.Error as error:
        raise InputError(f"{printable(path)} is not valid CSV: {error}.") from error
    rows = []
    for line, cells in filled:
        if line > header_line and cells != header:  # Files that were joined repeat their headings.
            padded = cells + [""] * len(header)
            split = padded[columns["split"]] if "split" in columns else None
            overflows = len(cells) > (len(header) or 2)
            rows.append(Row(line, padded[columns["file"]], padded[columns["label"]], split, overflows))
    if not rows:
        raise InputError(f"{printable(path)} has headings but no rows.")
    return {role: header[column] for role, column in columns.items() if header}, rows


def _read_text(path: Path) -> str:
    try:
        content = path.read_bytes()
        text = content.decode(encoding_of(content))
    except OSError as error:
        raise InputError(f"Cannot read {path}: {error.strerror}.") from error
    except UnicodeError:
        text = "\0"
    if "\0" in text:
        raise InputError(f"{path} is not text in UTF-8 or UTF-16. {SAVE_AS_UTF8}")
    return text


def _find_header(text: str, chosen: dict[str, str | None], path: Path) -> tuple[str, int, list[str], dict[str, int]]:
    tops = {
        delimiter: list(itertools.islice(filled_rows(text, delimiter), _MOST_TITLE_ROWS)) for delimiter in DELIMITERS
    }
    for delimiter, rows in tops.items():
        for line, cells in rows:
            if any(map(has_picture_extension, cells)):
                break
            fits = {role: _fitting(cells, role, name) for role, name in chosen.items()}
            if fits["file"] and fits["label"]:
                for role, columns in fits.items():
                    if len(columns) > 1:
                        remedy = "Rename one" if role == "split" else f"Choose one with data.{role}_column"
                        headings = some(cells[column] for column in columns)
                        raise InputError(f"{path} has several columns that could be the {role}: {headings}. {remedy}.")
                return delimiter, line, cells, {role: columns[0] for role, columns in fits.items() if columns}
    firsts = {delimiter: rows[0][1] for delimiter, rows in tops.items() if rows}
    for delimiter, cells in firsts.items():
        pictures = [has_picture_extension(cell) for cell in cells]
        if sorted(pictures) == [False, True] and not any(chosen.values()):
            return delimiter, 0, [], {"file": pictures.index(True), "label": pictures.index(False)}
    wanted = " and ".join(repr(chosen[role] or role) for role in ("file", "label"))
    widest: list[str] = max(firsts.values(), key=len, default=[])
    found = f"its first row has {some(widest, 10)}" if widest else "it is empty"
    raise InputError(
        f"{path} needs columns headed {wanted}, but {found}. data.file_column and data.label_column name others."
    )


def _fitting(cells: list[str], role: str, name: str | None) -> list[int]:
    def plain(heading: str) -> str:
        return re.sub(r"[\W_]", "", heading.casefold())

    if name in cells:
        return [column for column, cell in enumerate(cells) if cell == name]
    for pattern in (re.escape(plain(name)),) if name else _HEADINGS[role]:
        columns = [column for column, cell in enumerate(cells) if re.fullmatch(pattern, plain(cell))]
        if columns:
            return columns
    return []
