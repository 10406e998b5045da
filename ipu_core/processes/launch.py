"""Whether a launcher started this process as one of several, read from the environment."""

from __future__ import annotations

import os
from pathlib import Path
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


_PMI = _Variables("mpirun", "PMI_RANK", "PMI_SIZE", "MPI_LOCALNRANKS")
_PMI_PORT = _PMI._replace(rank="PMI_ID")  # MPICH's `mpirun -pmi-port`, which leaves the size to the user.
# Not SLURM_NTASKS, which the one process of a batch script has too.
_SRUN = _Variables("srun", "SLURM_PROCID", "SLURM_STEP_NUM_TASKS", None)
# One launcher may start another, as srun does torchrun, so the innermost comes first.
_LAUNCHERS = (
    _Variables("torchrun", "RANK", "WORLD_SIZE", "LOCAL_WORLD_SIZE"),
    _Variables("horovodrun", "HOROVOD_RANK", "HOROVOD_SIZE", "HOROVOD_LOCAL_SIZE"),
    _Variables("mpirun", "OMPI_COMM_WORLD_RANK", "OMPI_COMM_WORLD_SIZE", "OMPI_COMM_WORLD_LOCAL_SIZE"),
    _Variables("mpirun", "MV2_COMM_WORLD_RANK", "MV2_COMM_WORLD_SIZE", "MV2_COMM_WORLD_LOCAL_SIZE"),
    _PMI,
    _PMI_PORT,
    _SRUN,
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
    # A size without a rank is no launch: batch scripts export WORLD_SIZE for the sake of other programs.
    for names in (each for each in _LAUNCHERS if os.environ.get(each.rank)):
        if (names is _PMI and _is_slurms_pmi()) or (names is _PMI_PORT and "PMI_PORT" not in os.environ):
            continue
        if names is _PMI_PORT and _number(names.size) is None:
            raise LaunchError(
                "The environment has PMI_ID and PMI_PORT, as under `mpirun -pmi-port`, which do not say how many "
                f"processes there are. Leave that option out, or set PMI_SIZE to their number. {TO_WORK_ALONE}"
            )
        size, local_size = _number(names.size) or 1, _number(names.local_size) if names.local_size else None
        if size == 1 and local_size:  # As when each of srun's tasks starts a torchrun of its own.
            return Launch()
        if size == 1:
            continue
        rank = _number(names.rank) or 0
        if rank >= size:
            raise LaunchError(f"The environment has {names.rank}={rank}, which is not below {names.size}={size}.")
        if names is _SRUN and rank == 0 and _only_inherits_the_step(size):
            return Launch()
        on_one_host = local_size == size if local_size else _number("SLURM_STEP_NUM_NODES") == 1
        return Launch(names.launcher, rank, size, on_one_host)
    _refuse_a_rank_without_a_size()
    return Launch()


def _is_slurms_pmi() -> bool:
    """Under pmi2, srun sets MPICH's variables too, but for the local size. A later step may inherit stale ones."""
    if os.environ.get("MPI_LOCALNRANKS") or not (os.environ.get(_SRUN.rank) and os.environ.get(_SRUN.size)):
        return False
    is_this_jobs = os.environ.get("PMI_JOBID", "").startswith(f"{os.environ.get('SLURM_JOB_ID')}.")
    pmi, srun = ([os.environ.get(name) for name in (each.rank, each.size)] for each in (_PMI, _SRUN))
    if is_this_jobs or pmi == srun:
        return True
    if _number(_SRUN.size) != 1 and pmi[1]:
        raise LaunchError(
            f"The environment is ambiguous: PMI_RANK and PMI_SIZE make this process {pmi[0]} of {pmi[1]}, but Slurm's "
            f"variables make it {srun[0]} of {srun[1]}. Unset PMI_RANK or SLURM_PROCID, whichever is stale. "
            f"{TO_WORK_ALONE}"
        )
    return False


def _only_inherits_the_step(size: int) -> bool:
    """Whether this runs once, from the shell of `srun --pty bash` or from a batch script, and is not srun's task 0.

    An srun or sbatch typed into that shell passes on its variables, so only the task's process tells them apart.
    """
    has_pty = "SLURM_PTY_PORT" in os.environ
    task = _slurm_task()
    if task is not None:
        if task.is_batch_script:
            return True
        if task.pid == os.getpid() or not task.has_terminal:
            return False
        if task.group != os.getpgrp():  # Only an interactive shell gives each command a process group.
            return has_pty
    if has_pty:
        raise LaunchError(
            f"The environment is ambiguous: this may be the first of {size} tasks that srun started, or a command in "
            f"the shell of `srun --pty`. For one run of {size} processes, unset SLURM_PTY_PORT. For one process, set "
            f"{ALONE}=1."
        )
    return False


class _Task(NamedTuple):
    pid: int
    group: int
    has_terminal: bool
    is_batch_script: bool


def _slurm_task() -> _Task | None:
    """The process that Slurm itself started. None if it cannot be seen, as from inside a container."""
    pid = _number("SLURM_TASK_PID")
    try:
        stat, command, environment = (
            Path(f"/proc/{pid}", name).read_bytes() for name in ("stat", "cmdline", "environ")
        )
    except OSError:
        return None
    if f"SLURM_TASK_PID={pid}".encode() not in environment.split(b"\0") or pid is None:
        return None
    _, _, group, _, terminal, *_ = stat.rpartition(b")")[2].split()
    return _Task(pid, int(group), int(terminal) != 0, b"/slurm_script\0" in command)


def _refuse_a_rank_without_a_size() -> None:
    """Or each process would silently make a run of its own."""
    for name in ("PMI_RANK", "PMIX_RANK"):
        rank = os.environ.get(name, "")
        if rank.isdecimal() and int(rank) and not os.environ.get(_SRUN.size):
            raise LaunchError(
                f"The environment has {name}={rank}, so a launcher started several processes, but it does not say how "
                f"many. Set RANK, WORLD_SIZE and MASTER_ADDR in each. {TO_WORK_ALONE}"
            )


def _number(name: str) -> int | None:
    text = os.environ.get(name, "").strip()
    if text and not text.isdecimal():
        raise LaunchError(f"The environment's {name} must be a whole number, but is {text!r}.")
    return int(text) if text else None
