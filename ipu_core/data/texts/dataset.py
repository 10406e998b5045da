"""`data=text` and `data=text_mini`."""

from __future__ import annotations

import dataclasses
from pathlib import Path
from typing import Any, Collection, Generator, Mapping, Sequence

import numpy as np

from ipu_core.config import Config, InputError
from ipu_core.config.printing import printable
from ipu_core.data.tables import require_pyarrow
from ipu_core.interfaces import Data, Draw

from .choice import Choice, choose
from .encoding import Encoding
from .plain import read_plain
from .samples import Corpus

EMBEDDED = Path(__file__).parents[1] / "embedded" / "text_mini.txt.gz"
_OF_ITSELF = ("next_token", "masked_token")
_TABLES = (".csv", ".tsv", ".jsonl", ".ndjson", ".json", ".parquet", ".pq", ".xlsx", ".xls")
_USUAL_COLUMN = "text"


class TextData(Data):
    """A sample is (inputs under `transformers`' names, target). With no splits, it still gives a model's sizes."""

    def __init__(self, corpus: Corpus, source: str, packing: bool | str = False) -> None:
        self.corpus, self.encoding, self.source, self.packing = corpus, corpus.encoding, source, packing
        self.classes, self.target_kind = list(self.encoding.classes), self.encoding.kind
        self.train, self.val = corpus.splits.get("train", ()), corpus.splits.get("val", ())
        self.test = corpus.splits.get("test")

    @classmethod
    def without_samples(cls, encoding: Encoding, source: str) -> TextData:
        return cls(Corpus(encoding, {}, "", []), source)

    def batches(self, split: str, rows: np.ndarray, size: int, draw: Draw | None) -> Generator[Any, None, None]:
        for start in range(0, len(rows), size):
            yield getattr(self, split).take(rows[start : start + size])

    def example(self, split: str) -> Any:
        encoding, ids = self.encoding, np.zeros((1, self.encoding.length), np.int64)
        shape = {"class": (1,), "number": (1,), "labels": (1, len(self.classes))}.get(encoding.kind, ids.shape)
        target = np.zeros(shape, np.float32 if encoding.kind in ("number", "labels") else np.int64)
        return encoding.inputs(ids, np.ones(1, np.int64), ids if encoding.has_pairs else None), target

    def targets(self, split: str) -> np.ndarray:
        return (
            getattr(self, split).targets
            if self.target_kind in ("class", "labels", "number")
            else super().targets(split)
        )

    def texts(self) -> TextData:
        return self

    def model_arguments(self, configured: Collection[str]) -> dict[str, Any]:
        """These replace any that the config sets."""
        tokenizer = self.encoding.tokenizer
        sizes = {"vocabulary_size": tokenizer.size, "sequence_length": self.encoding.length}
        outputs = {} if self.target_kind in _OF_ITSELF else {"classes": len(self.classes) or 1}
        return {**sizes, **outputs, "special_tokens": dict(tokenizer.special)}

    def describe(self) -> dict[str, Any]:
        return {"data": {"fingerprint": self.corpus.fingerprint}}

    def files(self) -> Mapping[str, bytes]:
        return self.encoding.files()

    def plan_notes(self) -> Sequence[str]:
        tokenizer = self.encoding.tokenizer
        return [f"Tokenizer of {tokenizer.size:,} tokens: {printable(tokenizer.source)}", *self.corpus.notes]


def text(
    root: str | None,
    *,
    text: str | int | None = None,
    text_pair: str | int | None = None,
    target: str | int | None = None,
    sequence_length: int = 128,
    tokenizer: str = "auto",
    vocabulary_size: int | None = None,
    packing: bool | str = "auto",
    target_kind: str | None = None,
    run_folder: Path | None = None,
    config: Config | None = None,
    only: str | None = None,
    **keys: Any,
) -> TextData:
    """A reopened run, which has a `run_folder`, keeps the tokenizer and the classes that it began with.

    With `only`, `root` is that split alone.
    """
    if root is None:
        raise InputError(
            "data=text needs data.root: a text file, a folder of them, or a CSV, JSON lines or Parquet file."
        )
    has_rows = text is not None or is_table(root)
    kind = target_kind or (None if target is not None else "next_token")
    _check_keys(root, has_rows, kind, {"text_pair": text_pair, "target": target, **keys})
    saved = Encoding.saved_in(run_folder) if run_folder else None
    choice = Choice(saved.tokenizer) if saved else choose(tokenizer, vocabulary_size, str(kind), config)
    if has_rows:
        require_pyarrow()
        from .rows import read_rows

        columns = [str(each) for each in (_USUAL_COLUMN if text is None else text, text_pair) if each is not None]
        keys.update({"classes": saved.classes} if saved and saved.classes else {})
        corpus = read_rows(
            root, columns, None if target is None else str(target), choice, sequence_length, kind, only=only, **keys
        )
    else:
        roots = {only or "train": root, **{x: keys[f"{x}_file"] for x in ("val", "test") if keys.get(f"{x}_file")}}
        shares = {split: keys.get(f"{split}_share") for split in ("val", "test")}
        corpus = read_plain(roots, shares, keys.get("split_seed", 0), choice, sequence_length, str(kind))
    return TextData(corpus, f"text ({printable(root)})", packing)


def text_mini(
    target_kind: str | None = None, run_folder: Path | None = None, config: Config | None = None, **keys: Any
) -> TextData:
    """Two novels by Jane Austen."""
    if target_kind not in (None, *_OF_ITSELF):
        raise InputError("data=text_mini has no labels. Use task=language_model or task=masked_language_model.")
    data = text(str(EMBEDDED), target_kind=target_kind, run_folder=run_folder, config=config, **keys)
    data.source = "text_mini"
    return data


def is_table(path: str) -> bool:
    return path.lower().endswith((*_TABLES, *(f"{each}.gz" for each in _TABLES)))


def outline(config: Config, target_kind: str | None) -> TextData:
    """For planning a run whose corpus is not given. A tokenizer that would be fitted is taken to reach its size."""
    keys, kind = config.data.arguments, target_kind or "next_token"
    if kind not in _OF_ITSELF:
        raise InputError("The classes decide this model's size, so planning it needs data.root.")
    choice = choose(keys["tokenizer"], keys["vocabulary_size"], kind, config)
    tokenizer = dataclasses.replace(choice, kind="bpe").tokenizer(["outline"], lambda: iter(()), int)
    tokenizer.size = tokenizer.size if choice.given else choice.size
    return TextData.without_samples(Encoding(tokenizer, keys["sequence_length"], kind, [], []), "text")


def _check_keys(root: str, has_rows: bool, kind: str | None, keys: Mapping[str, Any]) -> None:
    given = {name for name, value in keys.items() if value is not None}
    for_labels = sorted(given & {"target", "classes", "label_separator", "decimal"})
    if not has_rows and (kind not in _OF_ITSELF or for_labels or "text_pair" in given):
        raise InputError(
            f"{printable(root)} is read as plain text, which has no labels or columns. Use task=language_model or "
            "task=masked_language_model or, if it is a table, name its column as data.text."
        )
    if kind in _OF_ITSELF and for_labels:
        raise InputError(f"A language model predicts its own text, so data.{for_labels[0]} would be ignored.")
    if kind not in _OF_ITSELF and "target" not in given:
        raise InputError(f"This task needs data.target, the column of {printable(root)} that it is to predict.")
    if kind in ("next_token", "token_class") and "text_pair" in given:
        raise InputError("This task takes one text at a time, so leave out data.text_pair.")
    for name in sorted(given & {"label_separator", "decimal"}) if kind == "token_class" else ():
        raise InputError(f"data.{name} would be ignored: tags come as a list, or between spaces.")
