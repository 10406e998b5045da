"""A split's samples, cut from the stored tokens. Each gives (a model's inputs, targets) for some rows."""

from __future__ import annotations

import dataclasses
from typing import Any, Mapping, NamedTuple, Sequence

import numpy as np

from .encoding import IGNORED, Encoding
from .store import Column


class Corpus(NamedTuple):
    """What a reader gives."""

    encoding: Encoding
    splits: Mapping[str, Any]  # Of `Windows` or of `Texts`.
    fingerprint: str
    notes: Sequence[str]


@dataclasses.dataclass(frozen=True)
class Windows:
    """Running text, in full rows. Each token is a target once, and only the last row has padding."""

    encoding: Encoding
    ids: Column
    lengths = None  # There is nothing to pack.

    @property
    def stride(self) -> int:
        frame = () if self.encoding.kind == "next_token" else self.encoding.tokenizer.frame
        return self.encoding.length - sum(map(len, frame))

    def __len__(self) -> int:
        return -(-(len(self.ids) - (self.encoding.kind == "next_token")) // self.stride)

    def take(self, rows: np.ndarray) -> tuple[dict[str, np.ndarray], np.ndarray]:
        starts, width = rows * self.stride, self.stride + (self.encoding.kind == "next_token")
        lengths = np.minimum(len(self.ids) - starts, width)
        ids = self.ids.rows(starts, lengths, width, 0)
        if self.encoding.kind != "next_token":
            before, after = self.encoding.tokenizer.frame
            ids = np.pad(ids, [(0, 0), (len(before), len(after))])
            ids[:, : len(before)] = before
            ids[np.arange(len(rows))[:, None], len(before) + lengths[:, None] + np.arange(len(after))] = after
            lengths = lengths + len(before) + len(after)
        return _predicting_itself(self.encoding, ids, lengths, None)


@dataclasses.dataclass(frozen=True)
class Texts:
    """Some rows of a table, a text each."""

    encoding: Encoding
    columns: Mapping[str, Column]  # "ids", and perhaps "types" and "tags".
    starts: np.ndarray
    counts: np.ndarray  # Of stored tokens.
    targets: np.ndarray  # One for each text or, with "tags", the class that each stored tag stands for.

    def __len__(self) -> int:
        return len(self.starts)

    @property
    def lengths(self) -> np.ndarray:
        """Of what the model sees."""
        return np.maximum(self.counts - 1, 1) if self.encoding.kind == "next_token" else self.counts

    def take(self, rows: np.ndarray) -> tuple[dict[str, np.ndarray], np.ndarray]:
        kind, starts, counts = self.encoding.kind, self.starts[rows], self.counts[rows]
        width = self.encoding.length + (kind == "next_token")
        stored = {name: each.rows(starts, counts, width, -(name == "tags")) for name, each in self.columns.items()}
        if kind in ("next_token", "masked_token"):
            return _predicting_itself(self.encoding, stored["ids"], counts, stored.get("types"))
        inputs, tags = self.encoding.inputs(stored["ids"], counts, stored.get("types")), stored.get("tags")
        return inputs, self.targets[rows] if tags is None else np.where(tags < 0, IGNORED, self.targets[tags])


def _predicting_itself(
    encoding: Encoding, ids: np.ndarray, lengths: np.ndarray, types: np.ndarray | None
) -> tuple[dict[str, np.ndarray], np.ndarray]:
    """The targets are the next tokens or, for a masked model, all that its task may choose to hide."""
    targets = np.where(np.arange(ids.shape[1]) < lengths[:, None], ids, IGNORED)
    if encoding.kind == "next_token":
        return encoding.inputs(ids[:, :-1], np.maximum(lengths - 1, 1)), targets[:, 1:].copy()
    return encoding.inputs(ids, lengths, types), np.where(np.isin(ids, encoding.tokenizer.markers), IGNORED, targets)
