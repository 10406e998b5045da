"""A `datasets.Dataset` that a user's `_target_` gave: texts to tokenise, or tokens already."""

from __future__ import annotations

import hashlib
import sys
from typing import Any, Mapping, Sequence

import numpy as np

from ipu_core.config import InputError
from ipu_core.data.spelling import SPLITS

from .store import Writer, cached

_INPUTS = ("input_ids", "attention_mask", "token_type_ids")


def splits_of(made: Any) -> dict[str, Any] | None:
    """By our names for the splits. None if these are not the library's Datasets."""
    library = sys.modules.get("datasets")
    if isinstance(made, Mapping):
        named = {SPLITS.get(str(name).lower()): each for name, each in made.items()}
    else:
        named = dict(zip(("train", "val", "test"), made if isinstance(made, (tuple, list)) else [made]))
    splits = {name: each for name, each in named.items() if name}
    is_theirs = hasattr(library, "Dataset") and all(isinstance(x, library.Dataset) for x in splits.values())  # type: ignore[union-attr]
    return splits if is_theirs and "train" in splits else None


def as_files(splits: Mapping[str, Any], keys: Mapping[str, Any]) -> dict[str, Any]:
    """`data=text`'s keys, with a Parquet file in the cache for each split."""
    for name in (name for name in ("root", "val_file", "test_file") if keys.get(name) is not None):
        raise InputError(f"data.{name} would be ignored, since data._target_ gives the texts.")
    target = keys.get("target")
    feature = splits["train"].features.get(target)
    names = getattr(getattr(feature, "feature", feature), "names", None)
    files = {split: _as_parquet(split, each, target, names) for split, each in splits.items()}
    if names and "test" in splits and not hasattr(feature, "feature") and splits["test"].unique(target) == [-1]:
        del files["test"]  # Its labels are withheld.
    named = {"root": files["train"], "val_file": files.get("val"), "test_file": files.get("test")}
    return {**keys, **named, "classes": keys.get("classes") or names}


def has_texts(dataset: Any) -> bool:
    """Tokens that a user has made come first."""
    return "input_ids" not in dataset.column_names and len(dataset) > 0 and isinstance(dataset[0].get("text"), str)


def as_samples(splits: Mapping[str, Any], kind: str | None) -> tuple[Any, ...]:
    """A user's own task, or a transform of theirs, gets the rows as they are."""
    given = tuple(splits[name] for name in ("train", "val", "test") if name in splits)
    if kind is None or "input_ids" not in given[0].column_names or given[0].format["type"] == "custom":
        return given
    return tuple(Tokenised(each, kind) for each in given)


class Tokenised:
    """Rows that have `input_ids`, as the samples that our tasks take."""

    def __init__(self, dataset: Any, kind: str) -> None:
        self._label = next((name for name in ("labels", "label") if name in dataset.column_names), None)
        self._inputs = [name for name in _INPUTS if name in dataset.column_names]
        self._rows, self._is_pair = dataset.with_format("numpy"), kind in ("class", "labels", "number")
        if self._is_pair and not self._label:
            raise InputError(f"This task needs a column `label`, but the Dataset has only {dataset.column_names}.")
        feature = dataset.features.get(self._label)
        self.classes = getattr(getattr(feature, "feature", feature), "names", None)

    def __len__(self) -> int:
        return len(self._rows)

    def __getitem__(self, row: int) -> Any:
        cells = self._rows[int(row)]
        inputs = {name: np.array(cells[name]) for name in self._inputs}
        if self._is_pair:
            return inputs, np.array(cells[self._label])
        return {**inputs, "labels": np.array(cells[self._label])} if self._label else inputs


def _as_parquet(split: str, dataset: Any, target: str | None, names: Sequence[str] | None) -> str:
    """With names in the place of the target's class numbers."""
    import pyarrow as pa
    import pyarrow.compute as pc
    import pyarrow.parquet as pq

    def tables() -> Any:
        for table in dataset.with_format("arrow").iter(4096):
            if names and target in table.column_names:
                labels = table[target].combine_chunks()
                is_list = hasattr(labels, "flatten")
                numbers = labels.flatten() if is_list else labels
                named = pa.array(names).take(pc.if_else(pc.less(numbers, 0), None, numbers))
                if is_list:
                    ends = np.cumsum([0, *pc.list_value_length(labels).fill_null(0).to_pylist()])
                    named = pa.ListArray.from_arrays(pa.array(ends, pa.int32()), named)
                table = table.set_column(table.column_names.index(target), target, named)
            yield table.replace_schema_metadata()

    def write(writer: Writer) -> dict[str, Any]:
        with pq.ParquetWriter(writer.folder / f"{split}.parquet", next(tables()).schema) as file:
            for table in tables():
                file.write_table(table)
        return {}

    if not len(dataset):
        raise InputError(f"The Dataset's {split} split is empty.")
    digest = hashlib.sha256()
    for batch in (batch for table in tables() for batch in table.to_batches()):
        digest.update(batch.serialize())
    return str(cached(("dataset", split, dataset.column_names, digest.hexdigest()), write)[0] / f"{split}.parquet")
