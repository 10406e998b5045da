"""`task=classification`: each sample has one class."""

from __future__ import annotations

from typing import Any, Mapping, Sequence

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional as F

from ipu_core import backend
from ipu_core.config import InputError
from ipu_core.interfaces import Data

from .base import TaskSettings
from .class_weights import weights_of_classes
from .metrics import ClassCounts, Metric, Ranks
from .mixup import mixup_coefficient
from .supervised import Supervised, example_target

_MOST_WITHOUT_TOP5 = 10


class Classifier(Supervised):
    name, target_kind, ranked_scores = "classification", "class", ("auroc",)

    def __init__(
        self,
        model: nn.Module,
        data: Data,
        settings: TaskSettings,
        class_weights: str | Sequence[float] | Mapping[Any, float] | None = None,
        label_smoothing: float | None = None,
    ) -> None:
        super().__init__(model, data, settings, len(data.classes))
        self._expect_labels = data.expect_labels
        data.expect_labels(self.columns or None)
        for split in () if self.pixels is not None else ("train", "val"):
            _check_sample(data, split, settings.mixup_alpha)
        self.label_smoothing = label_smoothing or 0.0
        self.class_weights = None if class_weights is None else weights_of_classes(class_weights, data)
        self.is_weighted = class_weights is not None
        self._is_plain = not self.is_weighted and not label_smoothing and type(self).losses is Classifier.losses
        if self.columns:
            self.check_settings()

    @property
    def scores(self) -> tuple[str, ...]:  # type: ignore[override]
        top5 = ("top5",) if self.columns > _MOST_WITHOUT_TOP5 else ()
        return "loss", "accuracy", "f1", "balanced_accuracy", "auroc", *top5

    def losses(self, outputs: Tensor, targets: Tensor) -> Tensor:
        """As torch's `cross_entropy` with `weight` and `label_smoothing`. PopTorch's takes no weights."""
        log_probabilities, targets = outputs.log_softmax(dim=1), targets.long()
        own = -log_probabilities.gather(1, targets[:, None])[:, 0]
        if self.class_weights is not None:
            weights = self.class_weights.to(outputs.device).to(outputs.dtype)
            own, log_probabilities = own * weights.index_select(0, targets), log_probabilities * weights
        smoothing = self.label_smoothing
        return (1 - smoothing) * own - smoothing * log_probabilities.mean(dim=1) if smoothing else own

    def activation(self, outputs: Tensor) -> Tensor:
        return outputs.softmax(dim=1)

    def target_weights(self, targets: Tensor) -> Tensor:
        return torch.ones(len(targets)) if self.class_weights is None else self.class_weights[targets.long()]

    def unweighted_values(self, outputs: Tensor, targets: Tensor) -> dict[str, Tensor]:
        return {"accuracy": (outputs.argmax(dim=1) == targets).float()}

    def outputs(self, inputs: Any, mixup: Tensor | None = None) -> Tensor:
        logits = super().outputs(inputs, mixup)
        if not self.columns:  # A user's data need not name its classes.
            self.columns = logits.shape[1]
            self._expect_labels(self.columns)  # An IPU would not notice a label that no output stands for.
            self.check_scores(self.scores, f"task={self.name}")
        if self.class_weights is not None and len(self.class_weights) != self.columns:
            raise InputError(f"task.class_weights has {len(self.class_weights)} classes, and the model {self.columns}.")
        return logits

    def means(self, outputs: Tensor, targets: Tensor, extras: Mapping[str, Tensor]) -> dict[str, Tensor]:
        if not self._is_plain:
            return super().means(outputs, targets, extras)
        # One operation, which also keeps the rounding sites of runs that were made before there were weights.
        loss, accuracy = self._against(outputs, targets)
        if "mixup" in extras:
            mixup, (other_loss, other_accuracy) = extras["mixup"], self._against(outputs, targets.roll(1, 0))
            loss = backend.poptorch().identity_loss(mixup * loss + (1 - mixup) * other_loss, "sum")
            accuracy = (mixup * accuracy + (1 - mixup) * other_accuracy).sum()
        return {"loss": loss, "accuracy": accuracy}

    def extras(self, batch: Any, steps: range, micro_batches: int) -> dict[str, Tensor]:
        extras, alpha = super().extras(batch, steps, micro_batches), self.settings.mixup_alpha
        if alpha:
            shares = torch.tensor([mixup_coefficient(alpha, self.settings.seed, step) for step in steps])
            extras["mixup"] = shares.repeat_interleave(micro_batches)
        return extras

    def host_columns(self, outputs: Tensor, targets: Tensor) -> dict[str, Tensor]:
        targets, self.columns = targets.long(), outputs.shape[1]
        outside = targets[(targets < 0) | (targets >= self.columns)]
        if len(outside):
            raise InputError(
                f"The data has the label {outside[0].item()}, but the classes are 0 to {self.columns - 1}."
            )
        columns = super().host_columns(outputs, targets)
        if "top5" in self.scores:
            # Of equal logits the first counts as the higher, as in argmax.
            own, is_earlier = outputs.gather(1, targets[:, None]), torch.arange(self.columns) < targets[:, None]
            columns["top5"] = torch.where(is_earlier, ~(outputs < own), ~(outputs <= own)).sum(dim=1) < 5
        return columns

    def metrics(self) -> list[Metric]:
        ranks = [Ranks(self.classes, of_labels=False)] if self.can_rank() else []
        return [ClassCounts(), *ranks, *super().metrics()]

    def decode(self, predictions: np.ndarray) -> list[dict[str, Any]]:
        names = self.classes or [str(number) for number in range(predictions.shape[1])]
        return [{"class": names[row.argmax()], "probabilities": dict(zip(names, row.tolist()))} for row in predictions]

    def example_targets(self, count: int) -> Tensor:
        return torch.arange(count) % self.columns

    def plan_note(self) -> str:
        notes = [f"label smoothing {self.label_smoothing}" if self.label_smoothing else "", super().plan_note()]
        if self.class_weights is not None:
            notes.insert(0, f"class weights from {self.class_weights.min():.3g} to {self.class_weights.max():.3g}")
        return "; ".join(filter(None, notes))

    def _against(self, logits: Tensor, labels: Tensor) -> tuple[Tensor, Tensor]:
        return F.cross_entropy(logits, labels), (logits.argmax(dim=1) == labels).float().mean()


def _check_sample(data: Data, split: str, mixup_alpha: float) -> None:
    target = example_target(data, split)
    if target is None or target.dim() != 1 or target.is_floating_point():
        raise InputError(
            f"task=classification needs samples of (input, class number), unlike those of {data.source}. The number "
            "must be one integer, of shape (). For other labels, use task=multilabel or task=regression, or name a "
            "task of your own as task._target_."
        )
    inputs = data.example(split)[0]
    inputs = torch.as_tensor(inputs) if hasattr(inputs, "dtype") else None
    if mixup_alpha and (inputs is None or not inputs.is_floating_point()):
        kind = "several tensors" if inputs is None else inputs.dtype
        raise InputError(f"mixup_alpha cannot blend inputs of {kind}. Use mixup_alpha=0.")
