"""Weighted means over a global batch, in plain PopTorch.

PopTorch averages its micro batches equally, and none of them knows the others' weights. So before a call, the host
works out a scale for each step, by which the equal mean of weighted values becomes their weighted mean.
"""

from __future__ import annotations

from typing import Any, Callable

import torch
from torch import Tensor
from torch.utils._pytree import tree_flatten

from ipu_core import processes
from ipu_core.config import InputError


def row_count(batch: Any) -> int:
    return tree_flatten(batch)[0][0].shape[0]  # len() would fix the batch size of an export.


def row_weights(weigh: Callable[[Any], Any], batch: Any, source: str) -> Tensor:
    """`weigh(batch)`, checked, in float64."""
    rows = row_count(batch)
    if tree_flatten(batch)[0][0].is_meta:  # The planner has only shapes.
        return torch.ones(rows, dtype=torch.float64, device="meta")
    weights = torch.as_tensor(weigh(batch)).detach().double()
    if weights.shape != (rows,):
        raise InputError(
            f"{source} must give a weight for each sample, of shape ({rows},), not {tuple(weights.shape)}."
        )
    wrong = weights[~(weights.isfinite() & (weights >= 0))]
    if len(wrong):
        raise InputError(f"{source} gave the weight {wrong[0].item()}, but each must be finite and at least 0.")
    return weights


def step_scales(weights: Tensor, steps: int) -> Tensor:
    """For each step, its samples over their total weight, in all processes. A step with no weight gets 0."""
    group, totals = processes.across_replicas(), weights.reshape(steps, -1).sum(dim=1)
    if weights.is_meta:
        return totals
    totals = group.gather(totals).sum(dim=0)
    return torch.where(totals > 0, len(weights) // steps * group.size / totals, 0.0)


def micro_batch_scales(weights: Tensor, steps: int, micro_batches: int) -> Tensor:
    """`step_scales`, once for each micro batch."""
    return step_scales(weights, steps).float()[:, None].expand(steps, micro_batches).flatten()


def sample_shares(weights: Tensor, steps: int) -> Tensor:
    """Each sample's weight times its step's scale, so that a step's shares average 1."""
    return (weights.reshape(steps, -1) * step_scales(weights, steps)[:, None]).flatten().float()


def weighted_mean(values: Tensor, shares: Tensor) -> Tensor:
    """A micro batch's part of the weighted mean. A value with no share adds nothing, even if it is NaN."""
    return (torch.where(shares > 0, values, torch.zeros_like(values)) * shares).mean()
