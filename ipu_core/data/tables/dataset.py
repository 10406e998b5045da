"""`data=table`: a row is a sample, one column its target, and the others its inputs."""

from __future__ import annotations

import dataclasses
import functools
from pathlib import Path
from typing import Any, Collection, Generator, Mapping, Sequence

import numpy as np

from ipu_core.config import InputError
from ipu_core.data.images.dataset import fingerprint
from ipu_core.data.notes import describe_counts, describe_numbers, some
from ipu_core.interfaces import Data, Draw

from . import require_pyarrow
from .column import quoted
from .encoding import FILE, Cells, Encoding


@dataclasses.dataclass(frozen=True)
class Samples:
    """Some `rows` of a table, whose cells and targets all splits share."""

    cells: Cells
    targets: np.ndarray
    rows: np.ndarray

    def __len__(self) -> int:
        return len(self.rows)


class TableData(Data):
    """A sample is (float32 inputs, target). With no samples, it still gives the sizes of a saved run's model."""

    def __init__(
        self, encoding: Encoding, source: str, splits: Mapping[str, Samples], notes: Sequence[str] = ()
    ) -> None:
        self.encoding, self.source, self.notes = encoding, source, notes
        self.classes, self.target_kind = list(encoding.classes), encoding.target_kind
        self.train, self.val, self.test = splits.get("train", ()), splits.get("val", ()), splits.get("test")

    @functools.cached_property
    def encoder(self) -> Any:
        from .encoder import Encoder

        return Encoder(self.encoding)

    @functools.cached_property
    def fingerprint(self) -> str:
        cells, targets = self.train.cells, self.train.targets
        return fingerprint(self.classes, *cells, targets, *(x.rows for x in (self.train, self.val, self.test) if x))

    def batches(self, split: str, rows: np.ndarray, size: int, draw: Draw | None) -> Generator[Any, None, None]:
        import torch

        samples = getattr(self, split)
        for start in range(0, len(rows), size):
            chosen = samples.rows[rows[start : start + size]]
            yield self.encoder(*map(torch.from_numpy, samples.cells.take(chosen))), samples.targets[chosen]

    def example(self, split: str) -> Any:
        shape = (1, len(self.classes)) if self.target_kind == "labels" else (1,)
        target = np.zeros(shape, np.int64 if self.target_kind == "class" else np.float32)
        return np.zeros((1, self.encoding.width), np.float32), target

    def targets(self, split: str) -> np.ndarray:
        samples = getattr(self, split)
        return samples.targets[samples.rows]

    def model_arguments(self, configured: Collection[str]) -> dict[str, Any]:
        """These replace any that the config sets."""
        return {"features": self.encoding.width, "classes": len(self.classes) or 1}

    def describe(self) -> dict[str, Any]:
        return {"data": {"fingerprint": self.fingerprint}}

    def files(self) -> Mapping[str, bytes]:
        return {FILE: self.encoding.to_json()}

    def plan_notes(self) -> Sequence[str]:
        train, val = self.targets("train"), self.targets("val")
        counts = describe_counts(self.classes, train, val) if self.classes else describe_numbers(train)
        return [*counts, *_describe_columns(self.encoding), *self.notes]


def table(
    root: str | None,
    target: str | int | None,
    *,
    ignore: Any = None,
    categorical: Any = None,
    classes: Sequence[object] | None = None,
    target_kind: str | None = None,
    run_folder: Path | None = None,
    **keys: Any,
) -> TableData:
    """A reopened run, which has a `run_folder`, encodes the table as it did when it began."""
    require_pyarrow()
    from .files import TableFile
    from .fitting import fit_columns
    from .labelled import read_labelled

    if root is None:
        raise InputError("data=table needs data.root: a CSV, TSV, JSON lines or Parquet file.")
    if target is None:
        file = TableFile(root)
        raise InputError(f"data=table needs data.target: one of {file.name}'s {some(map(quoted, file.names), 40)}.")
    notes: list[str] = []
    if run_folder:
        encoding = Encoding.saved_in(run_folder)
        found = read_labelled(root, str(target), encoding.target_kind, encoding.names, classes=encoding.classes, **keys)
        cells = encoding.read(found.rows)
    else:
        found = read_labelled(root, str(target), target_kind, ignore=_names(ignore), classes=classes, **keys)
        file = found.rows.parts[0].file
        forced = file.require(_names(categorical), "which data.categorical names")
        for name in (name for name in forced if name not in found.inputs):
            raise InputError(f"data.categorical names {quoted(name)}, which is not one of the model's inputs.")
        encoding, cells, notes = fit_columns(found, forced)
        encoding = dataclasses.replace(encoding, decimal_commas=file.may_group_with_points())
        notes += [f"Not used, since they have no heading: columns {some(map(str, file.unnamed))}"] * bool(file.unnamed)
    assert found.targets
    splits = {name: Samples(cells, found.targets.values, rows) for name, rows in found.splits.items()}
    return TableData(encoding, f"table ({found.rows.parts[0].file.name})", splits, [*found.notes, *notes])


def _names(setting: Any) -> list[str]:
    """One name or a list. A heading such as 2024 comes as a number."""
    return [] if setting is None else list(map(str, setting if isinstance(setting, list) else [setting]))


def _describe_columns(encoding: Encoding) -> list[str]:
    numbers, categories = encoding.numbers, encoding.categories
    lists = {
        "Numbers, standardised": [quoted(each.name) for each in numbers],
        "Numbers with missing cells": [quoted(each.name) for each in numbers if each.flags_missing],
        "Categories": [f"{quoted(each.name)} ({len(each.values):,})" for each in categories],
    }
    described = [f"{heading}: {some(names)}" for heading, names in lists.items() if names]
    return [f"{len(encoding.names):,} columns make {encoding.width:,} inputs", *described]
