"""`popdist.poptorch`: options whose replicas and processes are the launcher's to choose."""

from __future__ import annotations

from typing import NoReturn

from .. import popdist, poptorch
from ..poptorch._option_groups import _DistributedOptions


class _LaunchersDistribution(_DistributedOptions):
    def __init__(self) -> None:
        super(_DistributedOptions, self).__init__(
            num_distributed_processes=popdist.getNumInstances(), distributed_process_id=popdist.getInstanceIndex()
        )

    def configureProcessId(self, process_id: int, num_processes: int) -> NoReturn:
        _refuse("Distributed")  # The other setters come through here.


class Options(poptorch.Options):
    def __init__(self, ipus_per_replica: int | None = None) -> None:
        super().__init__()
        popdist._ipus_per_replica(ipus_per_replica)
        self._set(replication_factor=popdist.getNumLocalReplicas())
        self._distributed = _LaunchersDistribution()

    def replicationFactor(self, replication_factor: int) -> NoReturn:
        _refuse("replicationFactor")

    def useIpuId(self, ipu_id: int) -> NoReturn:
        _refuse("useIpuId")


def _refuse(name: str) -> NoReturn:
    raise RuntimeError(f"{name} cannot be set on popdist.poptorch.Options: the launcher decides it.")
