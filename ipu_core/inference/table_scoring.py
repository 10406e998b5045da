"""The table on which a trained model is scored. Whichever it is, it is encoded as the run's own was."""

from __future__ import annotations

import contextlib
import dataclasses
import logging
from typing import Any, Mapping

import numpy as np

from ipu_core.assembly.components import build
from ipu_core.config import Config, InputError
from ipu_core.config.data_keys import TABLE
from ipu_core.data.notes import some
from ipu_core.data.spelling import SPLITS
from ipu_core.data.tables import require_pyarrow
from ipu_core.data.tables.column import quoted
from ipu_core.data.tables.dataset import Samples, TableData
from ipu_core.data.tables.encoding import Encoding
from ipu_core.data.tables.targets import read_targets, refuse_totals
from ipu_core.runs.saved import SavedRun, recorded_fingerprint

from .inputs import ScoredData, moved

_FILES = {"root", "val_file", "test_file"}
_SHARES = {"val_share", "test_share", "split_seed"}

_log = logging.getLogger(__name__)


def scored_table(
    run: SavedRun, original: Config, encoding: Encoding, config: Config, keys: set[str], split: str
) -> ScoredData:
    """The run's own split, wherever its files now are, or else a file that `keys` name."""
    require_pyarrow()
    if config.data.target != TABLE:
        raise InputError(f"The run's inputs are a table's columns, which {config.data.target} cannot give.")
    recorded = recorded_fingerprint(run.summary)
    arguments = {**original.data.arguments, **{name: config.data.arguments[name] for name in keys}}
    files = {name for name in keys & _FILES if arguments[name]}
    try:
        data = build(dataclasses.replace(original.data, arguments=arguments))
        if data.fingerprint == recorded:
            return ScoredData(data, True)
    except InputError as error:
        if not files:
            raise error if keys else moved(error) from None
    if files:
        key = f"{split}_file" if f"{split}_file" in files else "root"
        for name in sorted(files - {key}):
            raise InputError(
                f"data.{name} would be ignored: --split {split} scores data.{split}_file or else data.root."
            )
        for name in sorted(keys & _SHARES):
            raise InputError(f"data.{name} would be ignored, since {arguments[key]} is not the run's own table.")
        # The run's decimal mark was that of its own file.
        decimal = arguments["decimal"] if "decimal" in keys else None
        data = _other_file(arguments[key], encoding, {**arguments, "decimal": decimal}, split)
    elif not keys:
        _log.warning(
            f"Warning: {data.source} has changed since the run (its fingerprint is {data.fingerprint}, and was "
            f"{recorded}). The scores may differ, and a seeded split may now hold training rows."
        )
    if keys and getattr(data, split):
        _warn_of_training_rows(original, recorded, getattr(data, split))
    return ScoredData(data, False)


def warn_of_unfamiliar(encoding: Encoding, counts: np.ndarray, file: str) -> None:
    """`counts` has, for each column, how many of its cells are `Encoding.unfamiliar`."""
    found = [f"{quoted(name)} ({count:,})" for name, count in zip(encoding.names, counts.tolist()) if count]
    if found:
        _log.warning(
            f"Warning: {file} has unexpected missing numbers, or rare or unseen categories, in {some(found)}. "
            "A missing number counts as the mean, and a rare or unseen category as none."
        )


def _other_file(path: str, encoding: Encoding, arguments: Mapping[str, Any], split: str) -> TableData:
    """The rows that its split column gives to `split`, or else all."""
    from ipu_core.data.tables.files import TableFile

    file = TableFile(path, [*encoding.names, str(arguments["target"])], arguments["decimal"], encoding.decimal_commas)
    (target,) = file.require([str(arguments["target"])], "which data.target names")
    inputs = file.require(encoding.names, "which the model takes")
    marks = arguments["split_column"] and file.find(arguments["split_column"])
    marks = [marks] if marks and marks not in (target, *inputs) else []
    rows, kind = file.read([*dict.fromkeys([*inputs, target]), *marks]), encoding.target_kind
    numbers = rows.numbers(target) if kind == "number" else None
    column = rows.column(target)
    targets = read_targets(column, kind, encoding.classes, arguments["label_separator"], numbers)
    refuse_totals(targets, column, range(len(rows)))
    chosen, source = np.arange(len(rows)), f"table ({file.name})"
    for name in marks:
        marked = rows.column(name).where(lambda value: SPLITS.get(value.lower()) == split)
        chosen, source = (chosen[marked], f"the {split} rows of {source}") if marked.any() else (chosen, source)
    cells = encoding.read(rows)
    warn_of_unfamiliar(encoding, encoding.unfamiliar(cells)[:, chosen].sum(axis=1), file.name)
    return TableData(encoding, source, {split: Samples(cells, targets.values, chosen)})


def _warn_of_training_rows(original: Config, recorded: Any, scored: Samples) -> None:
    own = None
    with contextlib.suppress(InputError):
        own = build(original.data)
    if own is None or own.fingerprint != recorded:
        _log.warning(
            "Warning: the run's own table has moved or changed, so these rows cannot be compared with it. "
            "If they come from it, they may include rows that the model trained on, which flatter the scores."
        )
        return
    seen = int(np.isin(_hashes(scored), _hashes(own.train)).sum())
    if seen:
        _log.warning(
            f"Warning: {seen:,} of these {len(scored):,} rows equal training rows, and may flatter the scores."
        )


def _hashes(samples: Samples) -> np.ndarray:
    """Of each row's cells and target."""
    hashes = np.zeros(len(samples), np.uint64)
    for column in (*samples.cells.numbers, *samples.cells.categories, *np.atleast_2d(samples.targets.T)):
        bits = np.nan_to_num(column[samples.rows].astype(np.float64), nan=np.inf, posinf=np.inf).view(np.uint64)
        hashes = (hashes ^ bits ^ (hashes >> np.uint64(32))) * np.uint64(0x9E3779B97F4A7C15)
    return hashes
