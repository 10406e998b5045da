"""The helper process in which torch's launcher starts and watches the processes of `local.launch`."""

from __future__ import annotations

import json
import logging
import os
import shutil
import signal
import sys
import tempfile
from pathlib import Path

from . import meeting, worker
from .launch import cores_each

FAILURES = "failures.json"
_SECONDS_BETWEEN_LOOKS = 0.1


def serve(scratch: str, count: int, threads: int | None, starter: int) -> None:
    """`threads` is how many all may have together, and `starter` the process that waits for this one."""
    folder = Path(scratch)
    for number in (signal.SIGUSR1, signal.SIGUSR2):  # Slurm's warnings are the starter's to act on.
        signal.signal(number, signal.SIG_IGN)
    try:
        failures = _launch(folder, count, threads)
        (folder / FAILURES).write_text(json.dumps(failures))
    finally:
        if os.getppid() != starter:  # It was killed, and cannot clear up.
            shutil.rmtree(folder, ignore_errors=True)
    os._exit(0)  # Unloading torch takes a second.


def threads_each(threads: int | None, count: int) -> int:
    import torch

    return max(1, min(threads or torch.get_num_threads(), cores_each(1)) // count)


def _launch(folder: Path, count: int, threads: int | None) -> list[tuple[int, int]]:
    """Returns the rank and the exit code of each process that failed."""
    from torch.distributed.elastic.multiprocessing.errors import ChildFailedError
    from torch.distributed.launcher.api import LaunchConfig, elastic_launch

    if not os.environ.get("OMP_NUM_THREADS"):
        os.environ["OMP_NUM_THREADS"] = str(threads_each(threads, count))
    # Torch's TCP store listens on every interface, so the launcher and the processes meet in files instead.
    os.environ["TORCH_DISABLE_SHARE_RDZV_TCP_STORE"] = "1"
    os.environ[meeting.FILE_VARIABLE] = str(folder / "meeting")
    tempfile.tempdir = str(folder)  # For the launcher's own folder, which it never removes.
    logging.disable(logging.ERROR)  # The run says what went wrong, and the launcher would bury that.
    config = LaunchConfig(
        min_nodes=1,
        max_nodes=1,
        nproc_per_node=count,
        run_id=folder.name,
        rdzv_backend="c10d",
        rdzv_endpoint=str(folder / "rendezvous"),
        rdzv_configs={"store_type": "file"},
        local_addr=meeting.LOOPBACK,
        max_restarts=0,
        monitor_interval=_SECONDS_BETWEEN_LOOKS,
    )
    try:
        elastic_launch(config, sys.executable)(*worker.arguments(folder))
    except ChildFailedError as error:
        return [(rank, failure.exitcode) for rank, failure in error.failures.items()]
    return []
