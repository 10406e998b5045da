"""What the plan says about a data set."""

from __future__ import annotations

import itertools
from typing import Iterable, Sequence

import numpy as np

from ipu_core.config.printing import printable

from .images.augmentation import Augmentation
from .images.preprocessing import Preprocessing

_MOST_CLASSES_LISTED = 20


def some(names: Iterable[str], most: int = 5) -> str:
    listed = list(names)
    rest = f" and {len(listed) - most:,} more" if len(listed) > most else ""
    return ", ".join(map(printable, listed[:most])) + rest


def describe_counts(classes: Sequence[str], train_labels: np.ndarray, val_labels: np.ndarray) -> list[str]:
    """The labels are class numbers, or for each sample a row of flags."""
    train, val = (
        np.bincount(labels, minlength=len(classes)) if labels.ndim == 1 else labels.sum(axis=0)
        for labels in (train_labels, val_labels)
    )

    def listing(labels: Iterable[int]) -> str:
        return ", ".join(f"{printable(classes[label])} ({train[label]:,} / {val[label]:,})" for label in labels)

    if len(set(train)) == len(set(val)) == 1:
        names = some(classes, _MOST_CLASSES_LISTED)
        lines = [f"{len(classes):,} classes of {train[0]:,} training and {val[0]:,} validation samples each: {names}"]
    elif len(classes) <= _MOST_CLASSES_LISTED:
        lines = [f"{len(classes)} classes (training / validation): {listing(range(len(classes)))}"]
    else:
        order = np.lexsort((val, train))
        lines = [
            f"{len(classes):,} classes of {train.min():,} to {train.max():,} training and {val.min():,} to "
            f"{val.max():,} validation samples. Smallest: {listing(order[:3])}. Largest: {listing(order[:-4:-1])}"
        ]
    for name, counts in (("training", train), ("validation", val)):
        if counts.any() and not counts.all():
            lines.append(f"Warning: no {name} samples of {some(itertools.compress(classes, counts == 0))}")
    if train_labels.ndim > 1 and len(train_labels):
        each = train_labels.sum(axis=1)
        lines.append(f"A training sample has {each.mean():.2g} labels on average, and {np.sum(each == 0):,} have none")
    return lines


def describe_numbers(train: np.ndarray) -> list[str]:
    if not len(train):
        return []
    return [f"Training targets from {train.min():g} to {train.max():g}, with a mean of {train.mean(dtype=float):g}"]


def describe_images(preprocessing: Preprocessing | None, augmentation: Augmentation) -> list[str]:
    lines = []
    if preprocessing:
        shorter = preprocessing.eval_resize
        how = f"the centre, once the shorter side is {shorter}" if shorter else "the whole picture, resized if need be"
        lines.append(f"Images of {' x '.join(map(str, preprocessing.shape))}: {how}")
    if augmentation:
        used = {
            f"random crops of {augmentation.random_crop} to 1 of the area": augmentation.random_crop,
            "flips": augmentation.flip,
            "the AutoAugment-style policy": augmentation.auto_augment,
        }
        lines.append(f"Training images get {', '.join(name for name, value in used.items() if value)}")
    return lines
