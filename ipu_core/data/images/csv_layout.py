"""Which files a CSV file lists, and in which class and split."""

from __future__ import annotations

import collections
import csv
import functools
import itertools
import os
import re
import unicodedata
from pathlib import Path, PureWindowsPath
from typing import Callable, Mapping, Sequence

from ipu_core.config import InputError
from ipu_core.config.printing import printable
from ipu_core.data.classes import as_seen
from ipu_core.data.notes import some
from ipu_core.data.spelling import MISSING, SPLITS, WHOLE_AS_FLOAT

from .layout import Listing, class_name
from .listing import contents, has_picture_extension
from .table import Row, read_table


def tables_in(root: str) -> dict[str, str]:
    """A folder's only CSV file, or those that are named after splits."""
    tables = [path for path in contents(root)[1] if path.lower().endswith((".csv", ".tsv"))]
    named = {SPLITS.get(Path(path).stem.lower()): path for path in tables}
    val = named.get("val") or named.get("test")
    if "train" in named:
        return {"train": named["train"], **({"val": val} if val else {})}
    return {"val" if val else "train": val or tables[0]} if val or len(tables) == 1 else {}


def list_tables(
    root: str, tables: Mapping[str, str], file_column: str | None, label_column: str | None, classes: Sequence[str]
) -> Listing:
    """`tables` has a CSV file for "train", "val" or both. File names in them are relative to `root`."""
    listing = Listing()
    find = _finder(root)
    mentions: dict[str, list[tuple[str, str, str]]] = collections.defaultdict(list)
    for default_split, table in tables.items():
        try:
            columns, rows = read_table(Path(table), file_column, label_column)
        except csv.Error as error:
            raise InputError(f"{printable(table)} is not valid CSV: {error}.") from error
        if not rows:
            raise InputError(f"{printable(table)} has headings but no rows.")
        if columns:
            listing.notes.append(f"Columns of {printable(os.path.basename(table))}: {some(columns)}")
        for row in rows:
            place = f"{table}, line {row.line}"
            split = default_split if row.split is None else SPLITS.get(row.split.lower())
            whole = WHOLE_AS_FLOAT.fullmatch(row.label)
            label = class_name(whole[1] if whole and row.label not in classes else row.label)
            path = find(row.file)
            fault = _fault(row, path, split, printable(label) in classes, root)
            if path and split and not fault:
                mentions[path].append((split, label, place))
            else:
                listing.faults.append(printable(f"{place}: {fault}."))
    _add_mentions(listing, mentions)
    return listing


def _fault(row: Row, path: str | None, split: str | None, known_label: bool, root: str) -> str | None:
    if row.overflows:
        return "the row has more cells than the table has columns. A name that holds the separator needs quotes"
    if not row.file:
        return "the row names no file"
    if re.search("[\r\n]", row.label + row.file):
        return "a cell runs over several lines, so a closing quote may be missing"
    if MISSING.fullmatch(as_seen(row.label)) and not known_label:
        advice = f". If {row.label} is a class, list it in data.classes" if as_seen(row.label) else ""
        return f"{row.file} has no label{advice}"
    if split is None:
        return f"the split of {row.file} is '{row.split}', which is none of train, val and test"
    if path is None and PureWindowsPath(row.file).drive:
        return f"{row.file} is on a Windows drive. Make it relative to {root}"
    return None if path else f"{os.path.join(root, row.file)} does not exist"


def _add_mentions(listing: Listing, mentions: Mapping[str, list[tuple[str, str, str]]]) -> None:
    has_val = any(split == "val" for each in mentions.values() for split, _, _ in each)
    repeats = unused = 0
    for path in sorted(mentions):  # So that sorting the table changes no result.
        (split, label, _), *others = mentions[path]
        if any(other[:2] != (split, label) for other in others):
            ways = " and ".join(f"{label} in {split} ({place})" for split, label, place in mentions[path])
            listing.faults.append(printable(f"{path} is listed as {ways}."))
        elif split == "test" and has_val:
            unused += 1
        else:
            repeats += len(others)
            split = "val" if split == "test" else split
            listing.paths[split].append(path)
            listing.labels[split].append(label)
    if repeats:
        listing.notes.append(f"Rows that repeat an earlier one, and count once: {repeats:,}")
    if unused:
        listing.notes.append(f"Not used: the test split of {unused:,}")


def _finder(root: str) -> Callable[[str], str | None]:
    """Finds a file as Windows or macOS would have, or by its name without the extension, if only one fits."""

    def loose(name: str) -> str:
        return unicodedata.normalize("NFC", name).casefold()

    @functools.lru_cache(maxsize=None)
    def index(folder: str) -> dict[str, list[str]]:
        found = collections.defaultdict(list)
        for path in itertools.chain(*contents(folder)) if os.path.isdir(folder) else ():
            name = loose(os.path.basename(path))
            found[name].append(path)
            if has_picture_extension(name):
                found[name.rpartition(".")[0]].append(path)
        return found

    def find(name: str) -> str | None:
        path = os.path.normpath(os.path.join(root, name.replace("\\", "/")))
        if os.path.lexists(path):
            return path
        folder, leaf = os.path.split(path)
        fits = index(folder if os.path.isdir(folder) else find(folder) or "").get(loose(leaf), []) if leaf else []
        return fits[0] if len(fits) == 1 else None

    return find
