"""A portable `popdist`. Any launcher stands in for poprun, and without poprun's variables a process has one replica."""

from __future__ import annotations

import os

from ipu_core import processes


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
