"""A labelled image data set in memory."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Sequence

import numpy as np


@dataclass(frozen=True)
class Split:
    images: np.ndarray  # uint8: sample, channel, height, width
    labels: np.ndarray

    def __len__(self) -> int:
        return len(self.labels)


@dataclass(frozen=True)
class ImageData:
    """Images stay bytes until they reach the device, which computes (pixel / 255 - mean) / std."""

    train: Split
    val: Split
    classes: Sequence[str]
    mean: float
    std: float
    source: str  # Where it came from, for the plan.

    @property
    def channels(self) -> int:
        return self.train.images.shape[1]

    @property
    def image_size(self) -> int:
        return self.train.images.shape[2]
