"""Validation scores, in float64 whatever the model's precision."""

from __future__ import annotations

from typing import Any, Mapping, Sequence

import numpy as np

from ipu_core.config import InputError

# Columns that are handed on for each sample, and not averaged. No metric's name can be mistaken for them.
_PREDICTIONS, _LABELS = "\0predictions", "\0labels"


def class_scores(logits: np.ndarray, labels: np.ndarray) -> dict[str, np.ndarray]:
    """Each sample's cross entropy and accuracy."""
    outside = labels[(labels < 0) | (labels >= logits.shape[1])]
    if len(outside):
        raise InputError(f"The data has the label {outside[0]}, but the classes are 0 to {logits.shape[1] - 1}.")
    with np.errstate(invalid="ignore"):
        shifted = logits.astype(np.float64) - logits.max(axis=1, keepdims=True)
        losses = np.log(np.exp(shifted).sum(axis=1)) - shifted[np.arange(len(labels)), labels]
    predictions = logits.argmax(axis=1)
    return {"loss": losses, "accuracy": predictions == labels, _PREDICTIONS: predictions, _LABELS: labels}


def mean_scores(batches: Sequence[Mapping[str, np.ndarray]], samples: int) -> dict[str, Any]:
    """`val_NAME` for each metric, from each sample's value, in order and with any padding at the end."""
    columns = {name: np.concatenate([batch[name] for batch in batches])[:samples] for name in batches[0]}
    kept = {name[1:]: columns.pop(name) for name in (_PREDICTIONS, _LABELS) if name in columns}
    means = {f"val_{name}": float(values.astype(np.float64).mean()) for name, values in columns.items()}
    return {**means, **kept, "val_samples": len(columns["loss"])}


def score(logits: np.ndarray, labels: np.ndarray) -> dict[str, Any]:
    return mean_scores([class_scores(logits, labels)], len(labels))
