"""Scoring a whole split on the host, in float64 whatever the model's precision."""

from __future__ import annotations

import collections
import math
from typing import TYPE_CHECKING, Any, Callable, Mapping

import numpy as np
import torch

if TYPE_CHECKING:
    from .base import Task

# Columns that are not averaged. No metric's name can be mistaken for them.
PREDICTIONS, TARGETS = "\0predictions", "\0targets"  # What the task's `metrics` are given.
_MOST_HELD = 2**22  # Values that wait, so that collectives and metrics work on large pieces.


def weight_of(name: str) -> str:
    """The column by whose total that of `name` is divided. Without one, it is the number of samples."""
    return f"\0weight of {name}"


class Scorer:
    """Takes `Task.sample_scores` of each batch, in order, with any padding at the end of the last.

    `gather` turns a column of this process's rows into one of all processes' rows.
    """

    def __init__(self, task: Task, rows: int, gather: Callable[[np.ndarray], np.ndarray] = lambda own: own) -> None:
        self._task, self._rows_left, self._gather = task, rows, gather
        self._metrics = task.metrics()
        self._held: list[Mapping[str, np.ndarray]] = []
        self._held_values = self._samples = 0
        self._totals: dict[str, float] = collections.defaultdict(float)

    def add(self, columns: Mapping[str, np.ndarray]) -> None:
        self._held.append(columns)
        self._held_values += sum(each.size for each in columns.values())
        if self._held_values >= _MOST_HELD:
            self._fold()

    def scores(self, split: str) -> dict[str, Any]:
        """`SPLIT_NAME` for each score, `SPLIT_samples`, and what the metrics keep for a picture."""
        self._fold()
        scores: dict[str, float] = {}
        for name in (name for name in self._totals if not name.startswith("\0")):
            weight = self._totals.get(weight_of(name), self._samples)
            scores[name] = self._totals[name] / weight if weight else math.nan
        details: dict[str, Any] = {}
        for metric in self._metrics:
            scores.update(metric.compute())
            details.update(metric.details())
        scores.update(self._task.derived_scores(scores))
        return {**{f"{split}_{name}": x for name, x in scores.items()}, **details, f"{split}_samples": self._samples}

    def _fold(self) -> None:
        if not self._held:
            return
        joined = {name: np.concatenate([each[name] for each in self._held]) for name in self._held[0]}
        self._held, self._held_values = [], 0
        columns = {name: self._gather(values)[: self._rows_left] for name, values in joined.items()}
        self._rows_left -= len(columns["loss"])
        self._samples += len(columns["loss"])
        if PREDICTIONS in columns:
            predictions, targets = (torch.from_numpy(columns.pop(name)) for name in (PREDICTIONS, TARGETS))
            for metric in self._metrics:
                metric.update(predictions, targets)
        for name, values in columns.items():
            self._totals[name] += float(values.astype(np.float64).sum())
