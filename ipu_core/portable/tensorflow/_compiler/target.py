"""The device that one program is compiled for."""

from __future__ import annotations

import dataclasses
from typing import Iterable

from .._marks import Scope
from .._system import Settings, reserved
from .graph import Node


@dataclasses.dataclass(frozen=True)
class Target:
    settings: Settings
    replicas: int  # In this process.

    @property
    def all_replicas(self) -> int:
        return self.replicas * self.settings.processes

    def number_among_all(self, replica: int) -> int:
        return self.settings.process * self.replicas + replica

    def is_stochastic(self, node: Node) -> bool:
        if node.scope.stochastic is not None:
            return bool(node.scope.stochastic)
        return self.settings.stochastic and not (self.settings.stochastic_only_if_identical and node.varying)

    @property
    def replicas_round_equal_values_alike(self) -> bool:
        settings = self.settings
        return settings.identical_seeds or settings.stable_replicas or settings.stochastic_only_if_identical


def target_for(scopes: Iterable[Scope], settings: Settings) -> Target:
    """Until IPUs are selected, a program gets as many as one replica needs."""
    devices = sorted({scope.device for scope in scopes if scope.device is not None}) or [0]
    if len(devices) > 1:
        raise ValueError(f"One program runs on one device, but this one is placed on the IPU devices {devices}.")
    needed = 1 + max(scope.shard or 0 for scope in scopes)
    if settings.ipus and devices[0] >= len(settings.ipus):
        raise ValueError(f"The program is placed on /device:IPU:{devices[0]}, but IPUConfig selects no such device.")
    ipus = settings.ipus[devices[0]] if settings.ipus else needed
    if ipus == reserved(ipus) and ipus >= needed:
        needed = reserved(needed)  # Three stages take four IPUs, and leave one idle.
    if ipus % needed:
        raise ValueError(
            f"The program needs {needed} IPUs for each replica, but its device has {ipus}. "
            f"Set IPUConfig.auto_select_ipus to {reserved(needed)} for each replica."
        )
    replicas = ipus // needed
    identical_seeds = settings.identical_seeds and replicas * settings.processes > 1
    return Target(dataclasses.replace(settings, ipus=(), identical_seeds=identical_seeds), replicas)
