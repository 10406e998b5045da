"""What the commands do about several processes: check a launcher's, or have their own started."""

from __future__ import annotations

import contextlib
from pathlib import Path
from typing import Callable

from ipu_core import processes
from ipu_core.config import Config, InputError
from ipu_core.config.process_checks import own_process_problems, process_problems
from ipu_core.imports import import_for_good
from ipu_core.processes.launch import TO_WORK_ALONE
from ipu_core.runs.folder import check_unused


def detect() -> processes.Launch:
    try:
        return processes.detect()
    except processes.LaunchError as error:
        raise InputError(str(error)) from error


def check_processes(config: Config) -> None:
    started = detect()
    problems = list(process_problems(config.ipu, started.size) if started.launcher else own_process_problems(config))
    if started.launcher and config.processes not in (None, started.size):
        problems = [
            f"processes={config.processes}, but {started.launcher} started {started.size}. Use processes=null, or "
            "start the command without the launcher."
        ]
    if started.size > 1:
        problems = [f"{problem} {TO_WORK_ALONE}" for problem in problems]
    if started.replicas not in (None, config.ipu.replicas):
        problems = [
            f"ipu.replicas={config.ipu.replicas}, but poprun started {started.replicas} replicas. "
            f"Use ipu.replicas={started.replicas}, or --num-replicas {config.ipu.replicas}."
        ]
    if problems:
        raise InputError(*problems)


def in_every_process(config: Config, work: Callable[[], int]) -> int:
    """`work` must pickle, since the processes may be ours to start."""
    if detect().launcher or config.distributed == "horovod":
        return import_for_good("ipu_core.training.distributed").in_every_process(config, work)
    if config.own_processes == 1:
        return work()
    from .own_processes import in_own_processes

    return in_own_processes(config, work)


def shared_folder(own: Path) -> Path:
    """Return process 0's folder. Hydra makes one in each process, and their names may hold different times."""
    group = processes.current()
    if group.size == 1:
        return own
    first = Path(group.gather_json(str(own))[0])
    if group.rank == 0:
        check_unused(first)
    elif own not in (first, Path.cwd()):
        with contextlib.suppress(OSError):
            own.rmdir()
    return first


def require_one_process(what: str) -> None:
    """Refuse a launcher of several processes, which would all do the same work and write the same files."""
    started = detect()
    if started.size > 1:
        raise InputError(
            f"{what} works in one process, but {started.launcher} started {started.size}. Start it without the "
            f"launcher. {TO_WORK_ALONE}"
        )
