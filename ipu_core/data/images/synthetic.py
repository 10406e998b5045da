"""Generated images that a model can learn, for trying a config out without data."""

from __future__ import annotations

import math
from typing import Any

import numpy as np

from ipu_core.config.limits import check_memory
from ipu_core.image_sizes import ImageSize, sides

from .dataset import ImageData, Split
from .options import Pixels, assemble


def synthetic(
    train_samples: int,
    val_samples: int,
    channels: int,
    image_size: ImageSize,
    classes: int,
    mean: Pixels,
    std: Pixels,
    **keys: Any,
) -> ImageData:
    """Each class is a fixed pattern under noise. Like any data set, it is the same for every seed."""
    shape = (channels, *sides(image_size))
    pixels = math.prod(shape)
    needed = (classes + 2 * max(train_samples, val_samples)) * pixels + 8 * (train_samples + val_samples)
    check_memory(needed, "The synthetic data", "Lower data.train_samples, val_samples, image_size or classes.")
    patterns = np.random.RandomState(0).randint(128, size=(classes, *shape), dtype=np.uint8)

    def split(samples: int, stream: int) -> Split:
        labels = np.arange(samples) % classes
        noise = np.random.RandomState(stream).randint(128, size=(samples, *shape), dtype=np.uint8)
        return Split(patterns[labels] + noise, labels)

    names = [str(label) for label in range(classes)]
    train, val = split(train_samples, 1), split(val_samples, 2)
    # The classes take turns, so their counts say nothing, and a smoke run's few samples deserve no warning.
    return assemble(train, val, names, mean, std, "synthetic", counted=False, **keys)
