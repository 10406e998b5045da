"""Seeding the IPU, and asking about it."""

from __future__ import annotations

import operator
from typing import Any

from .._system import system, uses_ipu_model
from .config import DeviceConnectionType, SelectionOrder, configure_ipu_system
from .scopes import device_ordinal

__all__ = [
    "DeviceConnectionType",
    "SelectionOrder",
    "configure_ipu_system",
    "get_num_of_ipus_in_device",
    "move_variable_initialization_to_cpu",
    "reset_ipu_seed",
    "running_on_ipu_model",
]


def reset_ipu_seed(
    seed: int, device: str = "/device:IPU:0", cpu_device: str = "cpu", experimental_identical_replicas: bool = False
) -> None:
    """Seed stochastic rounding and the stateful random operations. All emulated devices share the one seed."""
    device_ordinal(device)
    system.seed, system.calls = operator.index(seed), 0
    system.change(identical_seeds=bool(experimental_identical_replicas))


def get_num_of_ipus_in_device(ipu_device: str, device: str = "cpu") -> int:
    ordinal = device_ordinal(ipu_device)
    if ordinal >= len(system.settings.ipus):
        raise ValueError(f"IPUConfig has selected no {ipu_device}.")
    return system.settings.ipus[ordinal]


def move_variable_initialization_to_cpu(graph: Any = None) -> None:
    """Initialisers always run on the host here."""


def running_on_ipu_model() -> bool:
    """Whether the SDK's model of an IPU has been asked for. The emulation is the same either way."""
    return uses_ipu_model()
