"""Automatic loss scaling, as PopTorch does it: from a count of large gradients, and never skipping a step."""

from __future__ import annotations

import math

import torch

_LARGE_SHARE = 1e-7


class AutomaticLossScale:
    """`factor` multiplies the optimiser's own `loss_scaling`."""

    def __init__(self, loss_dtype: torch.dtype) -> None:
        self.factor = 1.0
        # The scale seeds the backward pass in the loss's dtype. Beyond this it would saturate unnoticed.
        self._largest = 2.0 ** math.floor(math.log2(torch.finfo(loss_dtype).max))

    def adjust(self, large: int, seen: int, scale: float) -> None:
        """From the counts of all replicas' gradients."""
        if large > _LARGE_SHARE * seen:
            self.factor /= 2
        elif 2 * scale <= self._largest:
            self.factor *= 2
