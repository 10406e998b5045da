"""`popdist.tensorflow`: an `IPUConfig` whose devices are the launcher's to choose."""

from __future__ import annotations

from typing import Any

from .. import popdist


def set_ipu_config(config: Any, ipus_per_replica: int | None = None, configure_device: bool = True) -> Any:
    """Select the IPUs of this process's replicas, and join them to those of the other processes."""
    ipus = popdist.getNumLocalReplicas() * popdist._ipus_per_replica(ipus_per_replica)
    if configure_device:
        config.select_ipus, config.auto_select_ipus = [], ipus
    distribution = config.experimental.multi_replica_distribution
    distribution.process_count, distribution.process_index = popdist.getNumInstances(), popdist.getInstanceIndex()
    return config
