"""`task.class_weights`, as a weight for each class number."""

from __future__ import annotations

from typing import Any, Mapping, Sequence

import numpy as np
import torch
from torch import Tensor

from ipu_core.config import InputError
from ipu_core.config.errors import nearest
from ipu_core.data.notes import some
from ipu_core.interfaces import Data


def weights_of_classes(setting: str | Sequence[float] | Mapping[Any, float], data: Data) -> Tensor:
    if setting == "balanced":
        weights = _balanced(data)
    elif isinstance(setting, Mapping):
        weights = _by_name(setting, data)
    else:
        weights = np.array(setting, np.float64)
        if data.classes and len(weights) != len(data.classes):
            raise InputError(
                f"task.class_weights has {len(weights)} entries, but {data.source} has {len(data.classes)} classes: "
                f"{some(data.classes, 10)}."
            )
    if not weights.any():
        raise InputError("task.class_weights are all 0, so there would be nothing to learn from.")
    return torch.tensor(weights, dtype=torch.float32)


def _balanced(data: Data) -> np.ndarray:
    """As scikit-learn's: each class has the same total weight. One with no training sample gets 1."""
    if "class_counts" not in data.fitted:
        if not len(data.train):
            raise InputError("task.class_weights=balanced needs the training split, which is not read. Give a list.")
        data.fitted["class_counts"] = np.bincount(data.targets("train"), minlength=len(data.classes)).tolist()
    counts = np.array(data.fitted["class_counts"], np.float64)
    return np.divide(counts.sum() / np.count_nonzero(counts), counts, out=np.ones_like(counts), where=counts > 0)


def _by_name(setting: Mapping[Any, float], data: Data) -> np.ndarray:
    """A class that is not named gets 1."""
    if not data.classes:
        raise InputError(f"task.class_weights names classes, but {data.source} has no `classes`. Give a list.")
    numbers, weights = {name: number for number, name in enumerate(data.classes)}, np.ones(len(data.classes))
    for key, weight in setting.items():
        name = str(key).lower() if isinstance(key, bool) and str(key) not in numbers else str(key)
        if name not in numbers:
            meant = nearest(name, list(numbers))
            advice = f"Did you mean {meant}?" if meant else f"They are {some(data.classes, 10)}."
            raise InputError(f"task.class_weights names {name}, which is not a class of {data.source}. {advice}")
        weights[numbers[name]] = weight
    return weights
