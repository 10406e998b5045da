"""Starting and stopping the processes of one run together. In a run of one process, this changes nothing."""

from __future__ import annotations

import contextlib
import logging
import os
import signal
import threading
from typing import Any, Callable

import torch

from ipu_core import backend, processes
from ipu_core.config import Config, InputError
from ipu_core.config.resuming import flatten
from ipu_core.interfaces import Data
from ipu_core.processes import Failure, ProcessFailed
from ipu_core.processes.launch import TO_WORK_ALONE, cores_each
from ipu_core.processes.signals import Interrupted, signals
from ipu_core.runs import outcome
from ipu_core.runs.saved import recorded_fingerprint
from ipu_core.runs.storage import StorageError

# These may name a host's own paths, or the time, and do not decide what a process computes.
_PATHS = (
    "data.root",
    "data.csv",
    "data.val_csv",
    "data.test_csv",
    "data.val_file",
    "data.test_file",
    "ipu.executable_cache",
)
_MAY_DIFFER = ("logger.", "data.workers", *_PATHS)

_log = logging.getLogger(__name__)


def in_every_process(config: Config, work: Callable[[], int]) -> int:
    """Join the launcher's processes and do the work, whose failure stops the others. Returns the exit code."""
    with signals.killing() if processes.detect().size > 1 else contextlib.nullcontext():
        group = backend.join_processes(config.distributed)
    if group.size == 1:
        return work()
    group.on_failure(_break_off_loading_or_compiling)
    if "OMP_NUM_THREADS" not in os.environ:
        torch.set_num_threads(min(torch.get_num_threads(), cores_each(group.local_size)))
    try:
        return work()
    except (Interrupted, Exception) as error:
        status, cause, code = stop_others(error)
        if group.rank == 0:
            for line in cause.problems if isinstance(cause, InputError) else [cause]:
                _log.error(line if status == "interrupted" else f"Error: {line}")
        return code


def stop_others(error: BaseException, status: str | None = None) -> tuple[str, BaseException, int]:
    """Returns the run's status, its cause and the exit code, which are another process's if that failed first."""
    group = processes.current()
    if group.failure is None:
        ending = own_ending(error, status)
        is_ours = status or isinstance(ending[1], (InputError, Interrupted, StorageError))
        text = str(ending[1]) if is_ours else f"{type(error).__name__}: {error}"
        failure = Failure(group.rank, f"Process {group.rank} of {group.size}: {text}", ending[0], ending[2])
        if group.fail(failure) is failure:
            return ending
    first: Any = group.failure
    return first.status, ProcessFailed(first), first.code


def own_ending(error: BaseException, status: str | None = None) -> tuple[str, BaseException, int]:
    if status or isinstance(error, StorageError):
        return status or "failed", error, outcome.FAILED
    if isinstance(error, Interrupted):
        return "interrupted", error, outcome.SIGNALLED + error.signal_number
    if signals.received:  # Any other error then is the stop itself, as a library passed it on.
        return "interrupted", Interrupted(signals.received), outcome.SIGNALLED + signals.received
    if isinstance(error, InputError):
        return "failed", error, outcome.BAD_INPUT
    _log.error("Training raised an error:", exc_info=error)
    return "failed", error, outcome.FAILED


def check_same_run(config: Config, data: Data, step: int) -> None:
    group = processes.current()
    if group.size == 1:
        return
    own = {key: repr(value) for key, value in flatten(config) if not key.startswith(_MAY_DIFFER)}
    own["the data's sizes"] = repr((len(data.train), len(data.val)))
    own["the data's fingerprint"] = repr(recorded_fingerprint(data.describe()))
    own["the step to start from"] = repr(step)
    first, *others = group.gather_json(own)
    for rank, other in enumerate(others, 1):
        for key in (key for key in {**first, **other} if first.get(key) != other.get(key)):
            raise InputError(
                f"The processes of a launch make one run, but {key} is {first.get(key)} in process 0 and "
                f"{other.get(key)} in process {rank}. {TO_WORK_ALONE}"
            )


def _break_off_loading_or_compiling() -> None:
    """Anywhere else the main thread soon comes to a collective, which tells it."""
    if signals.stops_at_once:
        signal.pthread_kill(threading.main_thread().ident or 0, signal.SIGTERM)
