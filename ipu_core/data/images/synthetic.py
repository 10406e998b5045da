"""Generated images that a model can learn, for trying a config out without data."""

from __future__ import annotations

import math
from typing import Any

import numpy as np

from ipu_core.config.limits import check_memory
from ipu_core.image_sizes import ImageSize, sides

from .dataset import ImageData, Split
from .options import Pixels, assemble, image_target_kind


def synthetic(
    train_samples: int,
    val_samples: int,
    channels: int,
    image_size: ImageSize,
    classes: int,
    mean: Pixels,
    std: Pixels,
    test_samples: int | None = None,
    target_kind: str | None = None,
    **keys: Any,
) -> ImageData:
    """Each class is a fixed pattern under noise. Like any data set, it is the same for every seed.

    An image with several labels shows one or two patterns. A number lies between two classes, and blends theirs.
    """
    kind, counts = image_target_kind(target_kind), (train_samples, val_samples, test_samples or 0)
    shape = (channels, *sides(image_size))
    pixels = math.prod(shape)
    needed = (classes + 2 * max(counts)) * pixels + (classes if kind == "labels" else 8) * sum(counts)
    check_memory(needed, "The synthetic data", "Lower data.train_samples, val_samples, image_size or classes.")
    patterns = np.random.RandomState(0).randint(128, size=(classes, *shape), dtype=np.uint8)

    def split(samples: int, stream: int) -> Split:
        labels = np.arange(samples) % classes
        random = np.random.RandomState(stream)
        noise = random.randint(128, size=(samples, *shape), dtype=np.uint8)
        if kind == "class":
            return Split(patterns[labels] + noise, labels)
        if kind == "labels":
            others, flags = random.randint(classes, size=samples), np.zeros((samples, classes), bool)
            flags[np.arange(samples), labels] = flags[np.arange(samples), others] = True
            return Split(np.maximum(patterns[labels], patterns[others]) + noise, flags)
        numbers = random.uniform(0, classes - 1, samples)
        for image, share, lower in zip(noise, *np.modf(numbers)):
            image += ((1 - share) * patterns[int(lower)] + share * patterns[int(lower) + 1]).astype(np.uint8)
        return Split(noise, numbers.astype(np.float32))

    names = [] if kind == "number" else [str(label) for label in range(classes)]
    train, val = split(train_samples, 1), split(val_samples, 2)
    keys.update(test=split(test_samples, 3) if test_samples else None, target_kind=kind)
    # The classes take turns, so their counts say nothing, and a smoke run's few samples deserve no warning.
    return assemble(train, val, names, mean, std, "synthetic", counted=False, **keys)
