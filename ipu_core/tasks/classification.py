"""`task=classification`, as one PopTorch `forward`."""

from __future__ import annotations

import inspect
import math
from typing import Any, Mapping

import numpy as np
import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_flatten, tree_map

from ipu_core import backend
from ipu_core.assembly.components import Data
from ipu_core.config import Config, InputError
from ipu_core.data.user_dataset import OwnData

from .base import Objective
from .scores import class_scores


class Classifier(Objective):
    """Takes images as bytes. Gives logits, or with labels the micro batch's loss and accuracy, in float32."""

    def __init__(self, model: nn.Module, data: Data, config: Config) -> None:
        super().__init__(model, data, config)
        self.loss = nn.CrossEntropyLoss()  # On log-probabilities, this is their NLL.
        self._dtype = getattr(torch, config.precision.compute)
        self._classes = len(data.classes)
        if isinstance(data, OwnData):
            for split in (data.train, data.val):
                split.stack_lists_of_numbers()
                _check_sample(split.first, config)
            # An IPU would not notice a label that no output stands for.
            data.train.class_count = data.val.class_count = self._classes or _output_count(model, data.train.first[0])

    def forward(self, inputs: Any, labels: Tensor | None = None, mixup: Tensor | None = None) -> Any:
        if self.pixels is not None:
            inputs = self.pixels(inputs)
        if mixup is not None:
            inputs = mixup * inputs + (1 - mixup) * inputs.roll(1, 0)
        logits = _logits(self.model, tree_map(self._in_compute_dtype, inputs))
        _check_logits(logits, len(tree_flatten(inputs)[0][0]), self._classes)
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

    def sample_scores(self, outputs: Any, batch: Any) -> dict[str, np.ndarray]:
        return class_scores(outputs.numpy(), batch[1].numpy())

    def _in_compute_dtype(self, inputs: Tensor) -> Tensor:
        return inputs.to(self._dtype) if inputs.is_floating_point() else inputs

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


def _output_count(model: nn.Module, inputs: Any) -> float:
    modes = {module: module.training for module in model.modules()}
    try:
        with torch.no_grad():
            return _logits(model.eval(), tree_map(torch.clone, inputs)).shape[1]
    except Exception:  # It may need a larger batch, or the device. A real fault shows again when it is compiled.
        return math.inf
    finally:
        for module, training in modes.items():
            module.training = training


def _check_sample(sample: Any, config: Config) -> None:
    is_pair = isinstance(sample, tuple) and len(sample) == 2 and isinstance(sample[1], Tensor)
    if not is_pair or sample[1].dim() != 1 or sample[1].is_floating_point():
        raise InputError(
            f"task=classification needs samples of (input, class number), unlike those of {config.data.target}. "
            "The number must be one integer, of shape (). For other labels, name a task of your own as task._target_."
        )
    if config.mixup_alpha and not (isinstance(sample[0], Tensor) and sample[0].is_floating_point()):
        kind = getattr(sample[0], "dtype", "several tensors")
        raise InputError(f"mixup_alpha cannot blend inputs of {kind}. Use mixup_alpha=0.")


def _check_logits(logits: Any, rows: int, classes: int) -> None:
    """A user's data need not name its classes, and any number of them will then do."""
    is_table = isinstance(logits, Tensor) and logits.dim() == 2
    if not is_table or logits.shape != (rows, classes or logits.shape[1]):
        found = f"tensor of shape {tuple(logits.shape)}" if isinstance(logits, Tensor) else type(logits).__name__
        raise InputError(f"The model must give logits of shape ({rows}, {classes or 'classes'}), but gave a {found}.")
