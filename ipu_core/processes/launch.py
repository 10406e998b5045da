"""Whether a launcher started this process as one of several, read from the environment."""

from __future__ import annotations

import os
from typing import NamedTuple

ALONE = "IPU_CORE_ONE_PROCESS"
TO_WORK_ALONE = f"If each process has work of its own, set {ALONE}=1."


class LaunchError(RuntimeError):
    """The processes were started in a way that cannot work."""


class Launch(NamedTuple):
    launcher: str | None = None
    rank: int = 0
    size: int = 1
    on_one_host: bool = True  # False where the launcher does not say.
    replicas: int | None = None  # In all processes. Only poprun decides that.


class _Variables(NamedTuple):
    launcher: str
    rank: str
    size: str
    local_size: str | None


# One launcher may start another, as srun does torchrun, so the innermost comes first.
_LAUNCHERS = (
    _Variables("torchrun", "RANK", "WORLD_SIZE", "LOCAL_WORLD_SIZE"),
    _Variables("horovodrun", "HOROVOD_RANK", "HOROVOD_SIZE", "HOROVOD_LOCAL_SIZE"),
    _Variables("mpirun", "OMPI_COMM_WORLD_RANK", "OMPI_COMM_WORLD_SIZE", "OMPI_COMM_WORLD_LOCAL_SIZE"),
    _Variables("mpirun", "PMI_RANK", "PMI_SIZE", "MPI_LOCALNRANKS"),
    # Not SLURM_NTASKS, which the one process of a batch script has too.
    _Variables("srun", "SLURM_PROCID", "SLURM_STEP_NUM_TASKS", None),
)
RANK_VARIABLES = tuple(each.rank for each in _LAUNCHERS)


def detect() -> Launch:
    if os.environ.get(ALONE, "") not in ("", "0"):
        return Launch()
    launch = _processes()
    total, local = _number("POPDIST_NUM_TOTAL_REPLICAS"), _number("POPDIST_NUM_LOCAL_REPLICAS")
    if total is None:
        return launch
    if not total or total != (local or total // launch.size) * launch.size:
        raise LaunchError(f"poprun's {total} replicas, {local} in each process, do not fit {launch.size} processes.")
    return launch._replace(launcher="poprun", replicas=total)


def cores_each(processes_on_host: int) -> int:
    """For this process to use. A launcher may have bound it to its share already."""
    every = os.cpu_count() or 1
    allowed = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else every
    return allowed if allowed * processes_on_host <= every else max(1, allowed // processes_on_host)


def _processes() -> Launch:
    is_shell = "SLURM_PTY_PORT" in os.environ  # What is typed into `srun --pty bash` runs once.
    # A size without a rank is no launch: batch scripts export WORLD_SIZE for the sake of other programs.
    present = [each for each in _LAUNCHERS if os.environ.get(each.rank) and not (is_shell and each.launcher == "srun")]
    for names in present:
        size, local_size = _number(names.size) or 1, _number(names.local_size) if names.local_size else None
        if size == 1 and local_size:  # As when each of srun's tasks starts a torchrun of its own.
            break
        if size == 1:
            continue
        rank = _number(names.rank) or 0
        if rank >= size:
            raise LaunchError(f"The environment has {names.rank}={rank}, which is not below {names.size}={size}.")
        on_one_host = local_size == size if local_size else _number("SLURM_STEP_NUM_NODES") == 1
        # Under its PMI plugin, srun sets MPICH's variables too, but for the local size.
        is_srun = not local_size and names.rank == "PMI_RANK" and present[-1].launcher == "srun"
        return Launch("srun" if is_srun else names.launcher, rank, size, on_one_host)
    return Launch()


def _number(name: str) -> int | None:
    text = os.environ.get(name, "").strip()
    if text and not text.isdecimal():
        raise LaunchError(f"The environment's {name} must be a whole number, but is {text!r}.")
    return int(text) if text else None
