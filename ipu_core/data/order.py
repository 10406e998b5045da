"""Which rows a run reads, and when. It follows from the seed and the epoch alone."""

from __future__ import annotations

import dataclasses
from typing import Any

import numpy as np

from ipu_core.config.steps import Steps
from ipu_core.interfaces import Data, shuffled_rows

training_rows = shuffled_rows  # The order of all data that has none of its own.


@dataclasses.dataclass(frozen=True)
class StreamRows:
    """Stands for an array too long to hold: `count` rows from `start` on, in runs that begin `stride` apart."""

    start: int
    count: int
    run: int = 1
    stride: int = 1

    def __len__(self) -> int:
        return self.count

    def __getitem__(self, part: slice) -> np.ndarray:
        runs, places = np.divmod(np.arange(*part.indices(self.count)), self.run)
        return self.start + runs * self.stride + places

    def share(self, run: int, rank: int, size: int) -> StreamRows:
        """Those of one of `size` processes, which take turns at `run` rows."""
        return StreamRows(self.start + rank * run, self.count // size, run, run * size)


def rows_of_calls(data: Data, seed: int, steps: Steps, epoch: int, first_call: int) -> Any:
    """The rows that are left of an epoch, from one of its calls on: an array, or `StreamRows`."""
    size = steps.samples_per_call
    if steps.is_stream:
        return StreamRows(first_call * size, (steps.calls_in(epoch) - first_call) * size)
    return data.training_rows(seed, epoch)[first_call * size : steps.calls_in(epoch) * size]


def evaluation_rows(samples: int, batch: int) -> np.ndarray:
    """Every row in order, then padding up to a whole batch, whose outputs are to be thrown away."""
    return np.arange(samples + -samples % batch) % samples


def balanced_rows(labels: np.ndarray, count: int, seed: int) -> np.ndarray:
    """`count` rows, to which the classes add one each in turn. A smaller count gives a subset of a larger one's."""
    shuffled = np.random.RandomState(seed).permutation(len(labels))
    by_class = shuffled[np.argsort(labels[shuffled], kind="stable")]
    turns = np.arange(len(labels)) - np.searchsorted(labels[by_class], labels[by_class])
    return np.sort(by_class[np.argsort(turns, kind="stable")[:count]])


def held_out(labels: np.ndarray, contents: np.ndarray, share: float, seed: int) -> np.ndarray:
    """Marks `share` of each class, but never none or all of one that has two samples, unless the share is 1.

    The choice follows from the files' contents, so it survives renaming, and copies stay on one side if they can.
    """
    if share == 1:
        return np.ones(len(labels), bool)
    distinct, which = np.unique(contents, return_inverse=True)
    ranks = np.random.RandomState(seed).permutation(len(distinct))[which]
    order = np.lexsort((ranks, labels))
    marked = np.zeros(len(labels), bool)
    for rows in np.split(order, np.flatnonzero(np.diff(labels[order])) + 1):
        wanted = min(max(1, round(share * len(rows))), len(rows) - 1)
        cuts = np.flatnonzero(np.diff(ranks[rows])) + 1
        marked[rows[: cuts[np.abs(cuts - wanted).argmin()] if len(cuts) else wanted]] = True
    return marked
