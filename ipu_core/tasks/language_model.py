"""`task=language_model` and `task=masked_language_model`."""

from __future__ import annotations

import math
import zlib
from typing import Mapping

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional as F

from ipu_core.config import InputError
from ipu_core.data.texts.encoding import IGNORED
from ipu_core.interfaces import Data

from .base import TaskSettings
from .packing import Shape
from .tokens import TokenTask

_USUAL_SHARE = 0.15
_MASKED, _REPLACED = 0.8, 0.1  # Of the chosen tokens, as in BERT. The rest stay as they are.


class _OverVocabulary(TokenTask):
    scores = ("loss", "accuracy", "perplexity")

    def derived_scores(self, scores: Mapping[str, float]) -> dict[str, float]:
        return {"perplexity": torch.tensor(scores["loss"], dtype=torch.float64).exp().item()}


class LanguageModel(_OverVocabulary):
    """Predicts each next token."""

    name, target_kind = "language_model", "next_token"

    def targets_of(self, sample: Mapping[str, Tensor]) -> Tensor:
        labels = sample.get("labels", sample["input_ids"]).long()
        if "attention_mask" in sample:
            labels = labels.masked_fill(sample["attention_mask"] == 0, IGNORED)
        return F.pad(labels[:, 1:], (0, 1), value=IGNORED)


class MaskedLanguageModel(_OverVocabulary):
    """Hides a share of each text's tokens, and predicts those. A user's Dataset brings its own masks, as `labels`."""

    name, target_kind = "masked_language_model", "masked_token"

    def __init__(self, model: nn.Module, data: Data, settings: TaskSettings, mask_share: float = _USUAL_SHARE) -> None:
        super().__init__(model, data, settings)
        self.share, self._tokenizer = mask_share, data.texts() and data.texts().encoding.tokenizer
        if not self._tokenizer:
            if mask_share != _USUAL_SHARE:
                raise InputError(f"task.mask_share would be ignored, since {data.source} brings its own masks.")
        elif self._tokenizer.special["mask"] is None:
            raise InputError(f"task={self.name} needs a tokenizer with a mask token, unlike {self._tokenizer.source}.")

    def drawn(
        self, inputs: dict[str, Tensor], targets: Tensor, steps: range | None
    ) -> tuple[dict[str, Tensor], Tensor]:
        """A text's draw follows from the seed, the step and its tokens. In evaluation, it follows from them alone."""
        if not self._tokenizer:
            return inputs, targets
        ids, chosen = inputs["input_ids"].numpy().copy(), np.zeros(targets.shape, bool)
        lengths, random = inputs["attention_mask"].sum(dim=1).tolist(), np.random.RandomState(0)
        for row, allowed in enumerate(targets.numpy() != IGNORED):
            when = [self.settings.seed, steps[row * len(steps) // len(ids)]] if steps else []
            random.seed([*when, zlib.crc32(ids[row, : lengths[row]].astype("<i8").tobytes())])
            places = random.permutation(np.flatnonzero(allowed))[: max(1, round(self.share * allowed.sum()))]
            kinds, others = random.random_sample(len(places)), random.randint(self._tokenizer.size, size=len(places))
            kept_or_replaced = np.where(kinds < _MASKED + _REPLACED, others, ids[row, places])
            ids[row, places] = np.where(kinds < _MASKED, self._tokenizer.special["mask"], kept_or_replaced)
            chosen[row, places] = True
        return {**inputs, "input_ids": torch.from_numpy(ids)}, targets.masked_fill(torch.from_numpy(~chosen), IGNORED)

    def slots(self, length: int, shape: Shape | None) -> int:
        # Each text of a packed row may round its count up.
        return math.ceil(self.share * length) + (shape.most if shape else 0) if self._tokenizer else length

    def plan_note(self) -> str:
        share = f"{self.share:.0%} of each text's tokens are hidden" if self._tokenizer else ""
        return "; ".join(filter(None, [share, super().plan_note()]))
