"""`task=multilabel`: each sample has any number of labels."""

from __future__ import annotations

from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional as F

from ipu_core.config import InputError
from ipu_core.interfaces import Data

from .base import TaskSettings
from .metrics import LabelCounts, Metric, Ranks
from .scores import TARGETS
from .supervised import Supervised, example_target


class Multilabel(Supervised):
    name, target_kind, ranked_scores = "multilabel", "labels", ("auroc", "mean_average_precision")
    scores = ("loss", "f1", *ranked_scores)

    def __init__(self, model: nn.Module, data: Data, settings: TaskSettings, threshold: float = 0.5) -> None:
        target = example_target(data, "val")
        if target is None or target.dim() != 2 or len(data.classes) not in (0, target.shape[1]):
            raise InputError(
                f"task=multilabel needs samples of (input, a vector with 0 or 1 for each label), unlike those of "
                f"{data.source}."
            )
        super().__init__(model, data, settings, target.shape[1])
        self.threshold = threshold
        self.check_settings()

    def losses(self, outputs: Tensor, targets: Tensor) -> Tensor:
        return F.binary_cross_entropy_with_logits(outputs, targets.to(outputs.dtype), reduction="none").mean(dim=1)

    def activation(self, outputs: Tensor) -> Tensor:
        return outputs.sigmoid()

    def host_columns(self, outputs: Tensor, targets: Tensor) -> dict[str, Tensor]:
        wrong = targets[(targets != 0) & (targets != 1)]
        if len(wrong):
            raise InputError(f"task=multilabel scores targets of 0 and 1, but the data has {wrong[0].item()}.")
        return {**super().host_columns(outputs, targets), TARGETS: targets.long()}

    def metrics(self) -> list[Metric]:
        ranks = [Ranks(self.classes, of_labels=True)] if self.can_rank() else []
        return [LabelCounts(self.columns, self.threshold), *ranks, *super().metrics()]

    def decode(self, predictions: np.ndarray) -> list[dict[str, Any]]:
        names = self.classes or [str(number) for number in range(self.columns)]
        rows = [dict(zip(names, row)) for row in predictions.tolist()]
        return [{"class": [name for name in row if row[name] >= self.threshold], "probabilities": row} for row in rows]

    def example_targets(self, count: int) -> Tensor:
        return (torch.arange(count)[:, None] + torch.arange(self.columns)) % 2
