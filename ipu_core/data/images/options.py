"""The keys that every data set has: subsets, size, augmentation and workers."""

from __future__ import annotations

import dataclasses
from typing import Any, Mapping, Sequence, Union

from ipu_core.config import InputError
from ipu_core.data.notes import describe_counts, describe_images
from ipu_core.data.order import balanced_rows
from ipu_core.image_sizes import ImageSize

from .augmentation import Augmentation
from .dataset import ImageData, Split, fingerprint
from .preprocessing import Preprocessing

Pixels = Union[float, Sequence[float]]


def assemble(
    train: Split,
    val: Split,
    classes: Sequence[str],
    mean: Pixels,
    std: Pixels,
    source: str,
    notes: Sequence[str] = (),
    record: Mapping[str, Any] | None = None,
    *,
    counted: bool = True,
    train_samples: int | None = None,
    val_samples: int | None = None,
    split_seed: int = 0,
    image_size: ImageSize | None = None,
    eval_resize: int | None = None,
    random_crop: float | None = None,
    flip: bool = False,
    auto_augment: bool = False,
    workers: int | str = "auto",
) -> ImageData:
    """Splits in files come with their preprocessing, and with a fingerprint in `record`."""
    stored = train.preprocessing or Preprocessing.keeping(train.images)
    wanted = dataclasses.replace(stored, image_size=image_size or stored.image_size, eval_resize=eval_resize)
    preprocessing = wanted if train.in_files or wanted != stored else None
    augmentation = Augmentation(random_crop, flip, auto_augment)
    subsets, record = [], dict(record or {})

    def subset(split: Split, key: str, count: int | None) -> Split:
        if count is None:
            return split
        if count > len(split):
            raise InputError(f"data.{key}={count} is more than the {len(split):,} that {source} has.")
        subsets.append(f"data.{key} keeps {count:,} of {len(split):,} samples")
        rows = balanced_rows(split.labels, count, split_seed)
        if "fingerprint" in record:
            record["fingerprint"] = fingerprint([record["fingerprint"], key], rows)
        return split.take(rows)

    train, val = subset(train, "train_samples", train_samples), subset(val, "val_samples", val_samples)
    train = dataclasses.replace(train, preprocessing=preprocessing, augmentation=augmentation, workers=workers)
    val = dataclasses.replace(val, preprocessing=preprocessing, workers=workers)
    counts = describe_counts(classes, train.labels, val.labels) if counted else [f"{len(classes):,} classes"]
    notes = [*counts, *describe_images(preprocessing, augmentation), *subsets, *notes]
    return ImageData(train, val, classes, mean, std, source, tuple(notes), record)
