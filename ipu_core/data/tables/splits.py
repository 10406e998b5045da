"""Which rows train, validate and test: as a column or further files say, or by seeded, stratified shares."""

from __future__ import annotations

from typing import Mapping, NamedTuple

import numpy as np

from ipu_core.config import InputError
from ipu_core.data.order import held_out
from ipu_core.data.spelling import SPLITS

from .column import Column, and_others, quoted
from .targets import Targets

_USUAL_VAL_SHARE = 0.2
_MOST_BANDS, _LEAST_IN_A_BAND = 10, 20


class Splits(NamedTuple):
    rows: dict[str, np.ndarray]  # For "train", "val" and perhaps "test": indices, in rising order.
    notes: list[str]


def split_rows(
    counts: Mapping[str, int],
    column: Column | None,
    strata: np.ndarray,
    source: str,
    val_share: float | None = None,
    test_share: float | None = None,
    seed: int = 0,
) -> Splits:
    """`counts` has the rows of the "train" file, and of any "val" and "test" files, whose rows follow in that order.

    `column` is the first file's split column. Each of `strata` gives its share. `source` starts a message.
    """
    ends = np.cumsum(list(counts.values()))
    rows = {split: np.arange(end - count, end) for (split, count), end in zip(counts.items(), ends)}
    origins = {split: f"data.{split}_file" for split in rows if split != "train"}
    if column is not None:
        for split, marked in _marked_rows(column).items():
            if split in origins:
                raise InputError(
                    f"{column.cell(int(marked[0]))}: a {split} row, but {origins[split]} already gives the {split} "
                    "split. Use only one of the two."
                )
            rows[split], origins[split] = marked, f"the column {quoted(column.name)}"
        if "val" not in rows and val_share is None:
            raise InputError(
                f"{column.span()}: the val split is empty, as no row says val. Mark some, or take a share of the "
                f"training rows with data.val_share={_USUAL_VAL_SHARE}."
            )
    shares = {"test": test_share, "val": _USUAL_VAL_SHARE if val_share is None and "val" not in rows else val_share}
    if sum(filter(None, shares.values())) >= 1:
        raise InputError(f"{source}: data.val_share and data.test_share leave the train split empty.")
    left = 1.0
    for split, share in shares.items():
        if share is not None:
            if split in rows:
                raise InputError(f"data.{split}_share would be ignored, since {origins[split]} gives the {split} rows.")
            pool = rows["train"]
            marked = held_out(strata[pool], np.arange(len(pool)), share / left, seed)
            if not marked.any():
                raise InputError(f"{source}: the {split} split is empty, as there are too few rows of each class.")
            rows["train"], rows[split], left = pool[~marked], pool[marked], left - share
            origins[split] = f"a stratified share of {share:g}, by data.split_seed={seed}"
    order = [split for split in ("train", "val", "test") if split in rows]
    note = "; ".join(f"{len(rows[split]):,} {split} rows from {origins[split]}" for split in order[1:])
    return Splits({split: rows[split] for split in order}, [note])


def strata_of(targets: Targets) -> np.ndarray:
    """A row's class, its rarest label, or the band of values that its number falls in."""
    values = targets.values
    if targets.kind == "class":
        return values
    if targets.kind == "labels":
        rarest_first = np.argsort(values.sum(axis=0, dtype=np.float64), kind="stable")
        marked = values.astype(bool)[:, rarest_first]
        return np.where(marked.any(axis=1), marked.argmax(axis=1), -1)
    bands = min(max(len(values) // _LEAST_IN_A_BAND, 1), _MOST_BANDS)
    return np.searchsorted(np.sort(values), values) * bands // len(values)


def _marked_rows(column: Column) -> dict[str, np.ndarray]:
    named = column.renamed(lambda value: SPLITS.get(value.lower(), ""))
    unknown = named.where(lambda value: not value)
    if unknown.any():
        row = int(unknown.argmax())
        raise InputError(
            f"{column.cell(row)}: {quoted(column[row])} is none of train, val and test{and_others(unknown)}. "
            "If the column means something else, set data.split_column=null."
        )
    if "train" not in named.values:
        raise InputError(f"{column.span()}: the train split is empty, as no row says train.")
    return {split: np.flatnonzero(named.codes == code) for code, split in enumerate(named.values)}
