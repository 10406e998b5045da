"""Which rows a run reads, and when. It follows from the seed and the epoch alone."""

from __future__ import annotations

import numpy as np


def training_rows(samples: int, seed: int, epoch: int) -> np.ndarray:
    """An epoch's order. Steps, micro batches and replicas take consecutive runs of it."""
    # RandomState's stream is frozen across NumPy versions, and Generator's is not.
    return np.random.RandomState([seed, epoch]).permutation(samples)


def evaluation_rows(samples: int, batch: int) -> np.ndarray:
    """Every row in order, then padding up to a whole batch, whose outputs are to be thrown away."""
    return np.arange(samples + -samples % batch) % samples


def balanced_rows(labels: np.ndarray, count: int, seed: int) -> np.ndarray:
    """`count` rows, to which the classes add one each in turn. A smaller count gives a subset of a larger one's."""
    shuffled = np.random.RandomState(seed).permutation(len(labels))
    by_class = shuffled[np.argsort(labels[shuffled], kind="stable")]
    turns = np.arange(len(labels)) - np.searchsorted(labels[by_class], labels[by_class])
    return np.sort(by_class[np.argsort(turns, kind="stable")[:count]])
