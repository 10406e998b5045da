"""Delayed scaling: an operand's scale follows the largest magnitude that it had in the last few steps."""

from __future__ import annotations

import math

import torch
from torch import Tensor

from ipu_core.processes.group import Group


class ScaleHistory:
    """One history for each site, shared by all micro batches and replicas."""

    def __init__(self, steps: int) -> None:
        self._steps = steps
        self._past: dict[int, list[float]] = {}
        self._seen: dict[int, float] = {}

    def begin_step(self) -> None:
        self._seen.clear()

    def amax(self, site: int, value: Tensor) -> float | None:
        """What to scale `value` by. None while there is no history, and it must go by its own."""
        own = value.abs().max().item()
        self._seen[site] = max(self._seen.get(site, 0.0), own if math.isfinite(own) else 0.0)
        return math.nan if math.isnan(own) else max(self._past.get(site, [0.0])) or None

    def end_step(self, group: Group) -> None:
        sites = sorted(self._seen)
        largest = group.gather(torch.tensor([self._seen[site] for site in sites])).amax(0).tolist()
        # A restored history may also have the sites of other processes' stages, which would go stale here.
        self._past = {site: [*self._past.get(site, ()), amax][-self._steps :] for site, amax in zip(sites, largest)}

    def read(self) -> dict[str, Tensor]:
        return {str(site): torch.tensor(past) for site, past in self._past.items()}

    def write(self, state: dict[str, Tensor]) -> None:
        self._past = {int(site): past.tolist() for site, past in state.items()}
