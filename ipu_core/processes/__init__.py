"""One job as several processes: who launched them, their collectives, and stopping together.

Torch is imported only once a group is joined.
"""

from __future__ import annotations

import atexit
import importlib.util
import os
import sys
from typing import TYPE_CHECKING

from .launch import Launch, LaunchError, detect
from .lifeline import Failure, ProcessFailed

if TYPE_CHECKING:
    from .group import Group

__all__ = [
    "Failure",
    "Launch",
    "LaunchError",
    "ProcessFailed",
    "current",
    "detect",
    "is_first",
    "join",
    "leave",
    "on_this_host",
]

_joined: Group | None = None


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
