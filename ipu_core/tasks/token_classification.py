"""`task=token_classification`: a tag for each word, scored by whole entities."""

from __future__ import annotations

from typing import Any, Mapping, Sequence

import numpy as np
from torch import Tensor, nn

from ipu_core.config import InputError
from ipu_core.interfaces import Data
from ipu_core.models.text import text_logits

from .base import TaskSettings
from .packing import with_segments
from .scores import weight_of
from .tokens import TokenTask

_OUTSIDE = "O"
_MARKS = {"B": "B", "I": "I", "E": "E", "L": "E", "S": "S", "U": "S"}  # Begin, inside, end or last, single or unit.


class TokenClassifier(TokenTask):
    name, target_kind, scores = "token_classification", "token_class", ("loss", "accuracy", "f1", "precision", "recall")
    decodes = True

    def __init__(self, model: nn.Module, data: Data, settings: TaskSettings) -> None:
        if not data.classes or all(name.isdigit() for name in data.classes):
            raise InputError(f"task={self.name} needs the tags' names, as `classes`, which {data.source} lacks.")
        super().__init__(model, data, settings)

    def text_scores(self, guesses: list[np.ndarray], targets: list[np.ndarray]) -> dict[str, np.ndarray]:
        found, true = ([entities([self.classes[tag] for tag in text]) for text in each] for each in (guesses, targets))
        hits, guessed, wanted = np.array([[len(a & b), len(a), len(b)] for a, b in zip(found, true)]).T
        weights = {weight_of("f1"): guessed + wanted, weight_of("precision"): guessed, weight_of("recall"): wanted}
        return {"f1": 2 * hits, "precision": hits, "recall": hits, **weights}

    def predictions(self, inputs: Mapping[str, Tensor]) -> Tensor:
        return text_logits(self.model, with_segments(inputs)).float().softmax(dim=-1)

    def decode(self, predictions: Any) -> list[dict[str, Any]]:
        """A tag for each token."""
        return [{"tags": [self.classes[tag] for tag in text.argmax(axis=-1)]} for text in predictions]


def entities(tags: Sequence[str]) -> set[tuple[str, int, int]]:
    """Each one's type, first word and last word, as CoNLL's scorer finds them. A tag with no mark is one by itself."""
    found, start, before = set(), 0, (_OUTSIDE, "")
    for place, tag in enumerate([*tags, _OUTSIDE]):
        mark, kind = _parts(tag)
        goes_on = before[0] in "BI" and mark in "IE" and kind == before[1]
        if not goes_on:
            if before[0] != _OUTSIDE:
                found.add((before[1], start, place - 1))
            start = place
        before = mark, kind
    return found


def _parts(tag: str) -> tuple[str, str]:
    if tag.upper() == _OUTSIDE:
        return _OUTSIDE, ""
    has_mark = tag[:1].upper() in _MARKS and tag[1:2] in ("", "-", "_")
    return (_MARKS[tag[0].upper()], tag[2:]) if has_mark else ("S", tag)
