"""`task=classification`, as one PopTorch `forward`."""

from __future__ import annotations

import inspect
from typing import Any, Mapping

import numpy as np
import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_flatten, tree_map

from ipu_core import backend
from ipu_core.config import InputError
from ipu_core.interfaces import Data

from .base import Task, TaskSettings
from .mixup import mixup_coefficient
from .scores import class_scores


class Classifier(Task):
    """Gives logits or, with labels, the micro batch's loss and accuracy, in float32."""

    loss: nn.Module
    target_kind = "class"

    def __init__(self, model: nn.Module, data: Data, settings: TaskSettings) -> None:
        super().__init__(model, data, settings)
        self.loss = nn.CrossEntropyLoss()  # On log-probabilities, this is their NLL.
        self.casts_inputs = self.pixels is not None
        self._classes = len(data.classes)
        self._expect_labels = data.expect_labels
        data.expect_labels(self._classes or None)
        for split in () if self.pixels is not None else ("train", "val"):
            _check_sample(tree_map(torch.as_tensor, data.example(split)), data.source, settings.mixup_alpha)

    def forward(self, inputs: Any, labels: Tensor | None = None, mixup: Tensor | None = None) -> Any:
        if self.pixels is not None:
            inputs = self.pixels(inputs)
        if mixup is not None:
            inputs = mixup * inputs + (1 - mixup) * inputs.roll(1, 0)
        logits = _logits(self.model, tree_map(self._in_compute_dtype, inputs))
        _check_logits(logits, len(tree_flatten(inputs)[0][0]), self._classes)
        self._expect_labels(logits.shape[1])  # An IPU would not notice a label that no output stands for.
        logits = logits.float()
        if labels is None:
            return logits
        loss, accuracy = self._against(logits, labels)
        if mixup is not None:
            other_loss, other_accuracy = self._against(logits, labels.roll(1, 0))
            loss = backend.poptorch().identity_loss(mixup * loss + (1 - mixup) * other_loss, "sum")
            accuracy = (mixup * accuracy + (1 - mixup) * other_accuracy).sum()
        return {"loss": loss, "accuracy": accuracy}

    def training_inputs(self, batch: Any) -> tuple[Any, ...]:
        return tuple(batch)

    def evaluation_inputs(self, batch: Any) -> tuple[Any, ...]:
        return (batch[0],)

    def training_batch(self, batch: Any, steps: range, micro_batches: int) -> Any:
        alpha, seed = self.settings.mixup_alpha, self.settings.seed
        if not alpha:
            return batch
        shares = torch.tensor([mixup_coefficient(alpha, seed, step) for step in steps])
        return (*batch, shares.repeat_interleave(micro_batches))

    def sample_scores(self, outputs: Any, batch: Any) -> dict[str, np.ndarray]:
        return class_scores(outputs.numpy(), batch[1].numpy())

    def _in_compute_dtype(self, inputs: Tensor) -> Tensor:
        return inputs.to(self.settings.compute.dtype(torch)) if inputs.is_floating_point() else inputs

    def _against(self, logits: Tensor, labels: Tensor) -> tuple[Tensor, Tensor]:
        return self.loss(logits, labels), (logits.argmax(dim=1) == labels).float().mean()


def _logits(model: nn.Module, inputs: Any) -> Any:
    """A dict or tuple is spread over `forward`'s arguments if it fits them, and is otherwise the one argument."""
    args, kwargs = (
        ((), inputs) if isinstance(inputs, dict) else (inputs if isinstance(inputs, tuple) else (inputs,), {})
    )
    try:
        inspect.signature(model.forward).bind(*args, **kwargs)
    except TypeError:
        args, kwargs = (inputs,), {}
    outputs = model(*args, **kwargs)
    return outputs["logits"] if isinstance(outputs, Mapping) and "logits" in outputs else outputs


def _check_sample(sample: Any, source: str, mixup_alpha: float) -> None:
    is_pair = isinstance(sample, tuple) and len(sample) == 2 and isinstance(sample[1], Tensor)
    if not is_pair or sample[1].dim() != 1 or sample[1].is_floating_point():
        raise InputError(
            f"task=classification needs samples of (input, class number), unlike those of {source}. "
            "The number must be one integer, of shape (). For other labels, name a task of your own as task._target_."
        )
    if mixup_alpha and not (isinstance(sample[0], Tensor) and sample[0].is_floating_point()):
        kind = getattr(sample[0], "dtype", "several tensors")
        raise InputError(f"mixup_alpha cannot blend inputs of {kind}. Use mixup_alpha=0.")


def _check_logits(logits: Any, rows: int, classes: int) -> None:
    """A user's data need not name its classes, and any number of them will then do."""
    is_table = isinstance(logits, Tensor) and logits.dim() == 2
    if not is_table or logits.shape != (rows, classes or logits.shape[1]):
        found = f"tensor of shape {tuple(logits.shape)}" if isinstance(logits, Tensor) else type(logits).__name__
        raise InputError(f"The model must give logits of shape ({rows}, {classes or 'classes'}), but gave a {found}.")
