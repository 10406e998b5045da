"""How people and spreadsheets write rows, splits and missing values. Tables and lists of images share it."""

from __future__ import annotations

import codecs
import csv
import io
import re
from typing import Iterator

DELIMITERS = ",;\t|"
SPLITS = {
    **dict.fromkeys(("train", "training"), "train"),
    **dict.fromkeys(("val", "valid", "validation", "dev", "eval"), "val"),
    **dict.fromkeys(("test", "testing"), "test"),
}
# What spreadsheets, R and pandas write for a missing value.
MISSING = re.compile(r"|NA|N/A|n/a|NaN|nan|NULL|null|<NA>|#N/A|#[A-Z/0]+[!?]")
WHOLE_AS_FLOAT = re.compile(r"(-?\d+)[.,]0+")
SAVE_AS_UTF8 = 'In a spreadsheet, save it as "CSV UTF-8".'


def encoding_of(start: bytes) -> str:
    return "utf-16" if start[:2] in (codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE) else "utf-8-sig"


def filled_rows(text: str, delimiter: str) -> Iterator[tuple[int, list[str]]]:
    """The rows that are not blank, without their trailing empty cells, and the line on which each ends."""
    reader = csv.reader(io.StringIO(text, newline=""), delimiter=delimiter, skipinitialspace=True)
    for row in reader:
        cells = [cell.strip() for cell in row]
        while cells and not cells[-1]:
            cells.pop()
        if cells:
            yield reader.line_num, cells
