"""One job as several processes: who launched them, their collectives, and stopping together.

Torch is imported only once a group is joined.
"""

from __future__ import annotations

import atexit
import importlib.util
import os
import sys
from typing import TYPE_CHECKING, Any, Mapping

from .launch import Launch, LaunchError, detect
from .lifeline import Failure, ProcessFailed

if TYPE_CHECKING:
    import torch

    from .group import Group

__all__ = [
    "Failure",
    "Launch",
    "LaunchError",
    "ProcessFailed",
    "across_replicas",
    "across_stages",
    "arrange",
    "counts",
    "current",
    "detect",
    "is_arranged_as",
    "is_first",
    "join",
    "leave",
    "on_this_host",
]

_joined: Group | None = None
_arrangements: dict[tuple[int, str], tuple[Group, Group]] = {}  # Kept, since torch's groups last until the exit.
_arrangement: tuple[Group, Group] | None = None  # Across stages, and across replicas.


def join(library: str = "auto") -> Group:
    """Meet the launch's other processes, over "torch" or "horovod". Later calls give the same group."""
    global _joined
    if _joined:
        return _joined
    launch = detect()
    if library == "horovod" and not _has_horovod():
        raise LaunchError("distributed=horovod needs Horovod, which is not installed. Use distributed=torch.")
    if launch.size == 1:
        return current()
    if library == "auto" and _has_horovod():
        library = "horovod" if _suits_horovod(launch) else "torch"
    if library == "horovod":
        from .horovod_group import HorovodGroup

        _joined = HorovodGroup(launch)
    else:
        from .torch_group import TorchGroup

        _joined = TorchGroup(launch)
    atexit.register(_joined.close)
    return _joined


def current() -> Group:
    """The group that was joined, or else this process alone."""
    from .group import Group

    return _joined or Group()


def arrange(stage_processes: int, device: torch.device) -> None:
    """From here on, each run of so many ranks is one pipeline. Every process must call this."""
    global _arrangement
    _arrangement, key = None, (stage_processes, str(device))
    if stage_processes == 1:
        return
    from .group import Group
    from .subgroups import Subgroup
    from .torch_group import TorchGroup

    whole, size = current(), current().size
    if not isinstance(whole, TorchGroup) or size % stage_processes:
        raise LaunchError(f"ipu.stage_processes={stage_processes} needs a multiple of as many processes, not {size}.")
    if key not in _arrangements:
        pipelines = [range(first, first + stage_processes) for first in range(0, size, stage_processes)]
        stages = [range(stage, size, stage_processes) for stage in range(stage_processes)]
        with whole.communicating("the making of pipelines"):
            pipeline = Subgroup(whole, pipelines, device)
            _arrangements[key] = pipeline, Subgroup(whole, stages, device) if len(pipelines) > 1 else Group()
    _arrangement = _arrangements[key]


def across_stages() -> Group:
    """The processes that hold the stages of this one's replicas, in their order. Usually that is this one alone."""
    from .group import Group

    return _arrangement[0] if _arrangement else Group()


def across_replicas() -> Group:
    """The processes that share out the replicas and the data, each with the same stages. Usually that is all."""
    return _arrangement[1] if _arrangement else current()


def counts() -> dict[str, int]:
    """For a checkpoint, since they decide the order of float32 sums."""
    stages = across_stages().size
    return {"processes": current().size, **({"stage_processes": stages} if stages > 1 else {})}


def is_arranged_as(saved: Mapping[str, Any]) -> bool:
    """Whether the `counts` among these entries are today's."""
    return (saved.get("processes", 1), saved.get("stage_processes", 1)) == (current().size, across_stages().size)


def is_first() -> bool:
    """Process 0 speaks and writes for all."""
    return not _joined or _joined.rank == 0


def on_this_host() -> int:
    return _joined.local_size if _joined else 1


def leave(code: int) -> int:
    """The exit code that all share: process 0's. The others wait for it, as a launcher may kill it once they exit."""
    return _joined.leave(code) if _joined else code


def _suits_horovod(launch: Launch) -> bool:
    has_only_mpi = launch.launcher == "mpirun" and not launch.on_one_host and "MASTER_ADDR" not in os.environ
    return has_only_mpi or launch.launcher in ("horovodrun", "poprun") or "horovod.torch" in sys.modules


def _has_horovod() -> bool:
    """The real one, and not the stand-in of `ipu-core run`."""
    spec = importlib.util.find_spec("horovod")
    return spec is not None and spec.name == "horovod" and spec.has_location
