"""This process's replicas, among those of all processes."""

from __future__ import annotations

from ipu_core import processes
from ipu_core.processes.group import Group

from ..options import Options
from ..poptorch_core import Error


def own_replicas(options: Options) -> range:
    """Random bits and saved state go by these numbers, so they do not depend on how processes share the replicas."""
    first = options.Distributed.processId * options.replication_factor
    return range(first, first + options.replication_factor)


def all_replicas(options: Options) -> int:
    return options.Distributed.numProcesses * options.replication_factor


def training_group(options: Options) -> Group:
    """The processes over which gradients are reduced."""
    rank, size = options.Distributed.processId, options.Distributed.numProcesses
    if size == 1:
        return Group()
    group = processes.across_replicas() if options.Distributed._spread.processes > 1 else processes.join()
    if (group.rank, group.size) != (rank, size):
        started = f"process {group.rank} of {group.size}" if group.size > 1 else "one process"
        raise Error(
            f"The options name process {rank} of {size}, but this was started as {started}. Start the script with "
            "a launcher such as torchrun, and use popdist.poptorch.Options()."
        )
    return group
