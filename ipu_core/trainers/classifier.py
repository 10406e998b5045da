"""Image classification as one PopTorch `forward`, and its placement on IPUs."""

from __future__ import annotations

import itertools
from typing import Any

import torch
from torch import Tensor, nn

from ipu_core import backend
from ipu_core.config import InputError
from ipu_core.data import ImageData


class Classifier(nn.Module):
    """Takes images as bytes. Gives logits, or with labels the micro batch's loss and accuracy, in float32."""

    def __init__(self, model: nn.Module, data: ImageData, dtype: torch.dtype) -> None:
        super().__init__()
        self.model = model
        self.loss = nn.CrossEntropyLoss()  # On log-probabilities, this is their NLL.
        self._dtype = dtype
        self._classes = len(data.classes)
        self._scale = 1 / (255 * data.std)
        self._shift = data.mean / data.std

    def forward(self, images: Tensor, labels: Tensor | None = None) -> Any:
        pixels = images.to(torch.float32) * self._scale - self._shift
        logits = self.model(pixels.to(self._dtype))
        _check_logits(logits, (len(images), self._classes))
        logits = logits.float()
        if labels is None:
            return logits
        return self.loss(logits, labels), (logits.argmax(dim=1) == labels).float().mean()


def _check_logits(logits: Any, shape: tuple[int, int]) -> None:
    if not isinstance(logits, Tensor) or logits.shape != shape:
        found = f"tensor of shape {tuple(logits.shape)}" if isinstance(logits, Tensor) else type(logits).__name__
        raise InputError(f"The model must give logits of shape {shape}, but gave a {found}.")


def place(classifier: Classifier, layers_per_ipu: list[int]) -> None:
    """Mark where each IPU's share begins. The stem comes before any mark, and so is on IPU 0."""
    model: Any = classifier.model
    if len(layers_per_ipu) > 1:
        parts = [*model.layers, getattr(model, "head", classifier.loss)]
        for ipu, first in enumerate(itertools.accumulate(layers_per_ipu[:-1]), start=1):
            if parts.count(parts[first]) > 1:
                raise InputError(
                    f"IPU {ipu} would begin at layer {first}, a module that the model uses more than once. "
                    "Give that layer a module of its own, or choose another ipu.layers_per_ipu."
                )
            backend.poptorch().BeginBlock(parts[first], ipu_id=ipu)
