"""A table's rows with their targets and their splits, whatever is then made of the other columns."""

from __future__ import annotations

import functools
import itertools
import operator
import os
from typing import NamedTuple, Sequence

import numpy as np

from ipu_core.config import InputError
from ipu_core.data.spelling import SPLITS

from .files import TableFile
from .rows import Rows
from .splits import split_rows, strata_of
from .targets import Targets, check_training_targets, read_targets, refuse_totals

USUAL_SPLIT_COLUMN = "split"


class Labelled(NamedTuple):
    rows: Rows  # Of the main file, and then of any validation and test files.
    inputs: list[str]  # The main file's headings for the `inputs` asked for.
    targets: Targets | None  # For all of the rows.
    splits: dict[str, np.ndarray]
    notes: list[str]


def read_labelled(
    root: str,
    target: str | None,
    target_kind: str | None,
    inputs: Sequence[str] | None = None,
    *,
    streamed: Sequence[str] = (),
    only: str | None = None,
    ignore: Sequence[str] = (),
    val_file: str | None = None,
    test_file: str | None = None,
    split_column: str | None = USUAL_SPLIT_COLUMN,
    val_share: float | None = None,
    test_share: float | None = None,
    split_seed: int = 0,
    classes: Sequence[object] | None = None,
    label_separator: str | None = None,
    decimal: str | None = None,
) -> Labelled:
    """`inputs` are the columns to keep. None keeps all but the target, the split column and those in `ignore`.

    `streamed` are columns that the caller will read in batches. With `only`, the file is that split alone, for
    scoring: the rows that its split column gives to it, or else all.
    """
    wanted = [*([target] if target else []), *(inputs or ()), *streamed]
    paths = {split: path for split, path in (("train", root), ("val", val_file), ("test", test_file)) if path}
    files = {split: TableFile(path, wanted, decimal) for split, path in paths.items()}
    if len({os.path.realpath(file.path) for file in files.values()}) < len(files):
        raise InputError(
            "data.root, data.val_file and data.test_file must be different files, or the scores would be too "
            "optimistic."
        )
    main = files["train"]
    for file in files.values():
        file.require(streamed, "which the config names")
    own = main.require([target], "which data.target names") if target else []
    split = split_column and main.find(split_column)
    if split_column and split_column != USUAL_SPLIT_COLUMN:
        (split,) = main.require([split_column], "which data.split_column names")
    ignored = main.require(ignore, "which data.ignore names")
    if set(own) & set(ignored):
        raise InputError(f"data.ignore names {own[0]}, which is the target.")
    split = None if split in (*own, *ignored) else split
    kept = None if inputs is None else main.require(inputs, "which the config names")
    first = main.read(None if kept is None else list(dict.fromkeys([*kept, *own, *([split] if split else [])])))
    if kept is None:
        unused = {*own, *ignored, split}
        kept = [name for name in first.names if name not in unused]
    parts = {"train": first}
    for name, file in list(files.items())[1:]:
        parts[name] = file.read(file.require(list(dict.fromkeys([*kept, *own])), f"which {main.name} has"))
    rows = functools.reduce(operator.add, parts.values())

    targets, strata, source = None, np.zeros(len(rows), np.int64), main.name
    if own:
        column = rows.column(own[0])
        numbers = rows.numbers(own[0]) if target_kind == "number" else None
        targets = read_targets(column, target_kind, classes, label_separator, numbers)
        for end, part in zip(itertools.accumulate(map(len, parts.values())), parts.values()):
            refuse_totals(targets, column, range(end - len(part), end))
        strata, source = strata_of(targets), column.span()
    if only:
        marked = first.column(split).where(lambda value: SPLITS.get(value.lower()) == only) if split else np.zeros(0)
        return Labelled(rows, kept, targets, {only: np.flatnonzero(marked if marked.any() else np.ones(len(rows)))}, [])
    counts = {name: len(part) for name, part in parts.items()}
    splits = split_rows(
        counts, first.column(split) if split else None, strata, source, val_share, test_share, split_seed
    )
    if targets:
        check_training_targets(targets, column, splits.rows, given=bool(classes))
    return Labelled(rows, kept, targets, splits.rows, [*splits.notes, *(targets.warnings if targets else ())])
