"""Seeding the IPU."""

from __future__ import annotations

import operator

from .._system import system
from .scopes import device_ordinal


def reset_ipu_seed(
    seed: int, device: str = "/device:IPU:0", cpu_device: str = "cpu", experimental_identical_replicas: bool = False
) -> None:
    """Seed stochastic rounding and the stateful random operations. All emulated devices share the one seed."""
    device_ordinal(device)
    system.seed, system.calls = operator.index(seed), 0
    system.change(identical_seeds=bool(experimental_identical_replicas))
