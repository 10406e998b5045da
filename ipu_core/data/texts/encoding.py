"""How a run turns a text into a row of tokens. The run's folder keeps it, for `predict` and `generate`."""

from __future__ import annotations

import dataclasses
import itertools
import json
from pathlib import Path
from typing import Any, NamedTuple, Sequence

import numpy as np

from ipu_core.config import InputError

from . import tokenizer as tokenizers
from .tokenizer import Tokenizer

FILE = "text.json"
IGNORED = -100  # The target of a token that adds nothing to the loss.


class Encoded(NamedTuple):
    ids: list[int]
    types: list[int]  # 1 in the second text of a pair.
    lost: int  # Tokens that were cut off.
    word_starts: list[int | None]  # If it was a list of words: each one's first token, unless that was cut off.


@dataclasses.dataclass(frozen=True)
class Encoding:
    tokenizer: Tokenizer
    length: int
    kind: str  # A task's `target_kind`.
    columns: Sequence[str]  # The headings of the text and of any second text. Plain files have none.
    classes: Sequence[str]

    @classmethod
    def saved_in(cls, run_folder: Path) -> Encoding | None:
        """None if the run was stopped before it had written one."""
        tokenizer = tokenizers.saved_in(run_folder / tokenizers.FOLDER)
        if not (run_folder / FILE).is_file() and tokenizer is None:
            return None
        try:
            values = json.loads((run_folder / FILE).read_bytes())
            names = ([*map(str, values[name])] for name in ("columns", "classes"))
            if tokenizer is None or not 0 < values["length"] <= 2**20:
                raise ValueError(f"it needs a length, and the folder {tokenizers.FOLDER}")
            return cls(tokenizer, int(values["length"]), str(values["kind"]), *names)
        except (OSError, ValueError, KeyError, TypeError) as error:
            raise InputError(f"{run_folder / FILE} is damaged: {error}") from error

    def files(self) -> dict[str, bytes]:
        values = {"length": self.length, "kind": self.kind, "columns": [*self.columns], "classes": [*self.classes]}
        own = {f"{tokenizers.FOLDER}/{name}": content for name, content in self.tokenizer.files.items()}
        return {**own, FILE: json.dumps(values, indent=2).encode()}

    @property
    def has_pairs(self) -> bool:
        return len(self.columns) > 1

    def encode(self, texts: Sequence[Any]) -> list[Encoded]:
        """Each is a text, a tuple of two, or a list of words."""
        whole = self.tokenizer.encode([" ".join(each) if isinstance(each, list) else each for each in texts])
        return [self._fitted(each, text) for each, text in zip(whole, texts)]

    def inputs(self, ids: np.ndarray, lengths: np.ndarray, types: np.ndarray | None = None) -> dict[str, np.ndarray]:
        """A model's arguments, under `transformers`' names."""
        real = np.arange(ids.shape[1]) < lengths[:, None]
        inputs = {"input_ids": np.where(real, ids, self.tokenizer.padding), "attention_mask": real.astype(np.int64)}
        return inputs if types is None else {**inputs, "token_type_ids": types}

    def padded(self, encoded: Sequence[Encoded]) -> dict[str, np.ndarray]:
        """`inputs`, as wide as the longest of these."""
        lengths = np.array([len(each.ids) for each in encoded])
        ids, types = np.zeros((2, len(encoded), lengths.max()), np.int64)
        for row, each in enumerate(encoded):
            ids[row, : lengths[row]], types[row, : lengths[row]] = each.ids, each.types
        return self.inputs(ids, lengths, types if self.has_pairs else None)

    def _fitted(self, whole: Any, text: Any) -> Encoded:
        ids, types, end = whole.ids, whole.type_ids, self.tokenizer.special["eos"]
        if self.kind == "next_token":  # One more than the length, since the last is only a target.
            ids = [*ids, end] if end is not None and ids[-1:] != [end] else ids
            kept = ids[: self.length + 1]
            return Encoded(kept, [0] * len(kept), len(ids) - len(kept), [])
        lost, stop = max(0, len(ids) - self.length), len(ids)
        if lost:
            is_kept = _longest_first(whole.sequence_ids, self.length)
            ids, types = (list(itertools.compress(each, is_kept)) for each in (ids, types))
            stop = is_kept.index(False)
        offsets = (
            itertools.accumulate((len(word) + 1 for word in text[:-1]), initial=0) if isinstance(text, list) else ()
        )
        starts = [whole.char_to_token(offset) for offset in offsets]
        return Encoded(ids, types, lost, [each if each is not None and each < stop else None for each in starts])


def _longest_first(owners: list[int | None], length: int) -> list[bool]:
    """Which tokens stay, by `transformers`' usual rule: the frame, and the start of each text. The longer gives way."""
    room, counts = length - owners.count(None), [owners.count(0), owners.count(1)]
    if room < 1 + bool(counts[1]):
        raise InputError(f"data.sequence_length={length} leaves no room for text beside the tokenizer's own markers.")
    shorter = int(counts[0] > counts[1])
    left = [0, 0]
    left[shorter] = min(counts[shorter], room // 2)
    left[1 - shorter] = room - left[shorter]
    is_kept = []
    for owner in owners:
        is_kept.append(owner is None or left[owner] > 0)
        if owner is not None:
            left[owner] -= 1
    return is_kept
