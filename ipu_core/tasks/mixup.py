"""Mixup's coefficient, which the host draws once for each step."""

from __future__ import annotations

import numpy as np

_STREAM = 0x6D6978  # Apart from the data order's, whose key is (seed, epoch).


def mixup_coefficient(alpha: float, seed: int, step: int) -> float:
    """The share that an image keeps in its blend with the one before it. Steps count from 1."""
    return float(np.random.RandomState([seed, step, _STREAM]).beta(alpha, alpha))
