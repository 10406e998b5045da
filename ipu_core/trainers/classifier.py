"""Image classification as one PopTorch `forward`, and its placement on IPUs."""

from __future__ import annotations

import itertools
from typing import Any

import torch
from torch import Tensor, nn

from ipu_core import backend
from ipu_core.data import ImageData


class Classifier(nn.Module):
    """Takes images as bytes. Gives logits, or with labels the micro batch's loss and accuracy, in float32."""

    def __init__(self, model: nn.Module, data: ImageData, dtype: torch.dtype) -> None:
        super().__init__()
        self.model = model
        self.loss = nn.CrossEntropyLoss()  # On log-probabilities, this is their NLL.
        self._dtype = dtype
        self._scale = 1 / (255 * data.std)
        self._shift = data.mean / data.std

    def forward(self, images: Tensor, labels: Tensor | None = None) -> Any:
        pixels = images.to(torch.float32) * self._scale - self._shift
        logits = self.model(pixels.to(self._dtype)).float()
        if labels is None:
            return logits
        return self.loss(logits, labels), (logits.argmax(dim=1) == labels).float().mean()


def place(classifier: Classifier, layers_per_ipu: list[int]) -> None:
    """Mark where each IPU's share begins. The stem comes before any mark, and so is on IPU 0."""
    model: Any = classifier.model
    if len(layers_per_ipu) > 1:
        parts = [*model.layers, getattr(model, "head", classifier.loss)]
        for ipu, first in enumerate(itertools.accumulate(layers_per_ipu[:-1]), start=1):
            backend.poptorch().BeginBlock(parts[first], ipu_id=ipu)
