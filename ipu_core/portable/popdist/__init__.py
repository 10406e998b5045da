"""A portable `popdist`. Any launcher stands in for poprun, and without poprun's variables a process has one replica."""

from __future__ import annotations

import os
from typing import Any, Callable, Container

from ipu_core import processes

from ..absent import absent_from

__getattr__ = absent_from("popdist")


def isPopdistEnvSet() -> bool:
    """Whether a launcher decides the replicas."""
    return processes.detect().launcher is not None


def init() -> None:
    processes.join()


def getNumInstances() -> int:
    return processes.detect().size


def getInstanceIndex() -> int:
    return processes.detect().rank


def getNumTotalReplicas() -> int:
    return processes.detect().replicas or getNumInstances()


def getNumLocalReplicas() -> int:
    return getNumTotalReplicas() // getNumInstances()


def getReplicaIndexOffset() -> int:
    return getInstanceIndex() * getNumLocalReplicas()


def getNumIpusPerReplica() -> int:
    return int(os.environ.get("POPDIST_NUM_IPUS_PER_REPLICA", 1))


def execute_on_instances(instances: Container[int], function: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    """Call the function only in the processes listed. The others get None, and do not wait."""
    return function(*args, **kwargs) if getInstanceIndex() in instances else None


def _ipus_per_replica(wanted: int | None) -> int:
    """What the program asks for, which the launcher must not contradict."""
    launched = getNumIpusPerReplica()
    if "POPDIST_NUM_IPUS_PER_REPLICA" in os.environ and wanted not in (None, launched):
        raise RuntimeError(f"ipus_per_replica is {wanted}, but the launcher gave each replica {launched}.")
    return wanted or launched
