"""A portable `popdist`, for one process. Under a launch of several, every call that depends on them refuses."""

from __future__ import annotations

import os

from ..launch import require_one_process


def isPopdistEnvSet() -> bool:
    """Whether a launcher has set the `POPDIST_*` variables."""
    return "POPDIST_NUM_TOTAL_REPLICAS" in os.environ


def init() -> None:
    require_one_process("popdist")


def getNumInstances() -> int:
    require_one_process("popdist")
    return 1


def getInstanceIndex() -> int:
    require_one_process("popdist")
    return 0


def getNumTotalReplicas() -> int:
    require_one_process("popdist")
    return int(os.environ.get("POPDIST_NUM_TOTAL_REPLICAS", 1))


def getNumLocalReplicas() -> int:
    return getNumTotalReplicas()


def getReplicaIndexOffset() -> int:
    return getInstanceIndex() * getNumLocalReplicas()


def getNumIpusPerReplica() -> int:
    return int(os.environ.get("POPDIST_NUM_IPUS_PER_REPLICA", 1))
