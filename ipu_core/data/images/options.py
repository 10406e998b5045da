"""The keys that every data set has: subsets, size, augmentation and workers."""

from __future__ import annotations

import dataclasses
from typing import Any, Mapping, Sequence, Union

import numpy as np

from ipu_core.config import InputError
from ipu_core.data.notes import describe_counts, describe_images, describe_numbers
from ipu_core.data.order import balanced_rows
from ipu_core.image_sizes import ImageSize

from .augmentation import Augmentation
from .dataset import ImageData, Split, fingerprint
from .preprocessing import Preprocessing

Pixels = Union[float, Sequence[float]]


def image_target_kind(asked: str | None, label_separator: str | None = None) -> str:
    """A task that does not say gets classes, unless a cell has several."""
    if label_separator and asked not in (None, "labels"):
        raise InputError("data.label_separator gives an image several labels, which needs task=multilabel.")
    if asked not in (None, "class", "labels", "number"):
        raise InputError(f"The task needs {asked} targets, but an image has a class, several labels or a number.")
    return asked or ("labels" if label_separator else "class")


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
    test: Split | None = None,
    target_kind: str | None = None,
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
    kind, has_classes = image_target_kind(target_kind), train.labels.dtype.kind in "iu"
    if kind == "number" and has_classes:
        raise InputError(
            f"The task needs a number for each image, but {source} has classes. Use task=classification, or "
            "data=folder with a CSV file of numbers."
        )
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
        rows = balanced_rows(split.labels if has_classes else np.zeros(len(split)), count, split_seed)
        if "fingerprint" in record:
            record["fingerprint"] = fingerprint([record["fingerprint"], key], rows)
        return split.take(rows)

    def ready(split: Split) -> Split:
        labels = split.labels[:, None] == np.arange(len(classes)) if kind == "labels" and has_classes else split.labels
        return dataclasses.replace(split, labels=labels, preprocessing=preprocessing, workers=workers)

    train = dataclasses.replace(ready(subset(train, "train_samples", train_samples)), augmentation=augmentation)
    val, test = ready(subset(val, "val_samples", val_samples)), None if test is None else ready(test)
    if kind == "number":
        counts = describe_numbers(train.labels)
    else:
        counts = describe_counts(classes, train.labels, val.labels) if counted else [f"{len(classes):,} classes"]
    notes = [*counts, *describe_images(preprocessing, augmentation), *subsets, *notes]
    return ImageData(train, val, classes, mean, std, source, tuple(notes), record, test, kind)
