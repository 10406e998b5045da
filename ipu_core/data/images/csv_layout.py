"""Which files a CSV file lists, and in which class and split."""

from __future__ import annotations

import collections
import functools
import itertools
import os
import re
import unicodedata
from pathlib import Path, PureWindowsPath
from typing import Callable, Iterator, Mapping, NamedTuple, Sequence

from ipu_core.config import InputError
from ipu_core.config.printing import printable
from ipu_core.data.classes import as_seen
from ipu_core.data.notes import some
from ipu_core.data.spelling import MISSING, SPLITS, WHOLE_AS_FLOAT

from .layout import Listing, Sample, class_name, used_splits
from .listing import contents, has_picture_extension
from .table import Row, read_table


class Reading(NamedTuple):
    """How the CSV files are to be read."""

    file_column: str | None
    label_column: str | None
    kind: str  # Of the targets.
    classes: Sequence[str]  # Those of `data.classes`.
    use_test: bool


def tables_in(root: str) -> dict[str, str]:
    """A folder's only CSV file, or those that are named after splits."""
    tables = [path for path in contents(root)[1] if path.lower().endswith((".csv", ".tsv"))]
    stems = {Path(path).stem.lower(): path for path in tables}
    named = used_splits({SPLITS[stem]: path for stem, path in stems.items() if stem in SPLITS}, use_test=True)
    return named or ({"train": tables[0]} if len(tables) == 1 else {})


def list_tables(root: str, tables: Mapping[str, str], reading: Reading, names_test: bool) -> Listing:
    """`tables` has CSV files by split, whose file names are relative to `root`. With `names_test`, the user chose the
    test split's, so it is the test split even without a validation split, and must have labels.
    """
    listing, test = Listing(), Listing()
    find, rows = _finder(root), list(_rows(listing, tables, reading, names_test))
    has_third = names_test or any(split == "val" for _, split, _ in rows)
    mentions: dict[str, list[Sample]] = collections.defaultdict(list)
    for row, split, place in rows:
        label, path = _label(row, reading), find(row.file)
        split = "val" if split == "test" and not has_third else split
        fault = _fault(row, path, split, reading, root)
        if path and split and not fault:
            mentions[path].append(Sample(path, label, split, printable(place)))
        else:
            (test if split == "test" else listing).faults.append(printable(f"{place}: {fault}."))
    _add_mentions(listing, test, mentions)
    test_rows = [row for row, split, _ in rows if split == "test" and has_third]
    labels = {_label(row, reading) for row in test_rows if row.label and _is_labelled(row, reading)}
    if test_rows and not reading.use_test:
        listing.notes.append(f"Not used: the test split of {len(test_rows):,}")
    elif test_rows:
        is_labelled = listing.knows_any(labels, reading.classes) if reading.kind == "class" else bool(labels)
        listing.add_test(test, is_labelled or names_test)
    return listing


def _rows(
    listing: Listing, tables: Mapping[str, str], reading: Reading, names_test: bool
) -> Iterator[tuple[Row, str | None, str]]:
    """Each row with its split and its place."""
    for split, table in tables.items():
        name = printable(os.path.basename(table))
        if split == "test" and not reading.use_test:
            listing.notes.append(f"Not used: {name}")
            continue
        try:
            headings, rows = read_table(Path(table), reading.file_column, reading.label_column)
        except InputError as error:
            if split != "test" or names_test:
                raise
            listing.notes.append(f"Warning: there will be no test score. {error}")  # A competition's has no labels.
            continue
        if headings:
            listing.heading = headings["label"]
            listing.notes.append(f"Columns of {name}: " + some(f"{role} from '{x}'" for role, x in headings.items()))
        for row in rows:
            if split == "test" and SPLITS.get((row.split or split).lower()) != split:
                raise InputError(f"{printable(table)}, line {row.line}: a test row has the split {row.split!r}.")
            yield row, split if row.split is None else SPLITS.get(row.split.lower()), f"{table}, line {row.line}"


def _label(row: Row, reading: Reading) -> str:
    whole = reading.kind == "class" and row.label not in reading.classes and WHOLE_AS_FLOAT.fullmatch(row.label)
    return class_name(whole[1] if whole else row.label)


def _is_labelled(row: Row, reading: Reading) -> bool:
    """Among several labels, an empty cell means none of them."""
    if reading.kind == "labels" and not as_seen(row.label):
        return True
    return not MISSING.fullmatch(as_seen(row.label)) or printable(_label(row, reading)) in reading.classes


def _fault(row: Row, path: str | None, split: str | None, reading: Reading, root: str) -> str | None:
    if row.overflows:
        return "the row has more cells than the table has columns. A cell that holds the separator needs quotes"
    if not row.file:
        return "the row names no file"
    if re.search("[\r\n]", row.label + row.file):
        return "a cell runs over several lines, so a closing quote may be missing"
    if not _is_labelled(row, reading):
        advice = f". If {row.label} is a class, list it in data.classes" if as_seen(row.label) else ""
        return f"{row.file} has no number" if reading.kind == "number" else f"{row.file} has no label{advice}"
    if split is None:
        return f"the split of {row.file} is '{row.split}', which is none of train, val and test"
    if path is None and PureWindowsPath(row.file).drive:
        return f"{row.file} is on a Windows drive. Make it relative to {root}"
    return None if path else f"{os.path.join(root, row.file)} does not exist"


def _add_mentions(listing: Listing, test: Listing, mentions: Mapping[str, list[Sample]]) -> None:
    repeats = 0
    for path in sorted(mentions):  # So that sorting the table changes no result.
        first, *others = mentions[path]
        if any((other.label, other.split) != (first.label, first.split) for other in others):
            ways = " and ".join(f"{each.label} in {each.split} ({each.place})" for each in mentions[path])
            listing.faults.append(printable(f"{path} is listed as {ways}."))
        else:
            repeats += len(others)
            (test if first.split == "test" else listing).samples.append(first)
    if repeats:
        listing.notes.append(f"Rows that repeat an earlier one, and count once: {repeats:,}")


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
