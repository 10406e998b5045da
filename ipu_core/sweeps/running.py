"""Running a sweep's jobs on this machine, so many at a time."""

from __future__ import annotations

import contextlib
import faulthandler
import functools
import os
from typing import Any, Callable, Iterator, Sequence

from ipu_core.config import Config
from ipu_core.config.schema import LIGHTNING, TENSORFLOW
from ipu_core.processes.local import how_it_ended
from ipu_core.processes.signals import signals
from ipu_core.runs import outcome
from ipu_core.runs.folder import LOG

from .manifest import Job, Manifest
from .processes import Processes
from .progress import OUTPUT, SweepProgress
from .results import NOT_STARTED, appending, record_failure, result_of

Task = Callable[[], int]

# All but the first are imported only once a run is under way.
_EVERY_JOB_IMPORTS = (
    "ipu_core.training.resume",
    "ipu_core.trainers.torch_trainer",
    "torch._dynamo",
    "matplotlib.figure",
    "matplotlib.backends.backend_agg",
)


def imports_of(configs: Sequence[Config]) -> Iterator[Any]:
    """For `Processes.preload`. A user's own modules are left out, since they may not survive a fork."""
    yield from (*_EVERY_JOB_IMPORTS, "torchmetrics")
    trainers = {config.trainer.target for config in configs}
    yield from ["pytorch_lightning"] if LIGHTNING in trainers else []
    yield from [_import_tensorflow, "keras"] if TENSORFLOW in trainers else []


def _import_tensorflow() -> None:
    from ipu_core.backend import tensorflow

    tensorflow.load()


def run_jobs(
    processes: Processes, sweep: Manifest, tasks: Sequence[tuple[Job, Task]], configs: Sequence[Config]
) -> dict[int, int]:
    """The exit code of each job that was started, by its number. `configs` are those that the tasks will run."""
    gpus_each = max((config.own_processes for config in configs), default=1)
    waiting, slots = list(tasks), sweep.settings.jobs
    running: dict[int, Job] = {}
    codes: dict[int, int] = {}
    was_signalled = False
    with contextlib.closing(SweepProgress(sweep, len(tasks))) as progress:
        while running or (waiting and not signals.received):
            while waiting and len(running) < slots and not signals.received:
                job, task = waiting.pop(0)
                slot = min(set(range(len(running) + 1)) - set(running))
                running[slot] = job
                progress.started(job)
                processes.start(slot, functools.partial(_in_slot, slot, slots, gpus_each, job, task))
            if signals.received and not was_signalled:
                was_signalled = True
                processes.signal(signals.received)
            for slot, code in processes.ended().items():
                job = running.pop(slot)
                code = codes[job.number] = _settled(job, code)
                progress.ended(job, code)
                if code and sweep.settings.stop_on_failure:
                    waiting.clear()
            progress.show(list(running.values()))
    return codes


def _settled(job: Job, code: int) -> int:
    """A process that died could not record that."""
    if code >= 0 and (result_of(job).status not in ("running", NOT_STARTED) or code > outcome.SIGNALLED):
        return code
    record_failure(job, f"Its process {how_it_ended(code)}.", outcome.FAILED)
    return outcome.FAILED


def _in_slot(slot: int, slots: int, gpus_each: int, job: Job, task: Task) -> int:
    if slots > 1:
        with appending(job.path / OUTPUT) as output:
            for stream in (1, 2):
                os.dup2(output.fileno(), stream)
        _take_share(slot, slots, gpus_each)
    with appending(job.path / LOG) as log:
        faulthandler.enable(log)
        return task()


def _take_share(slot: int, slots: int, gpus_each: int) -> None:
    """A job of several processes shares this out again."""
    import torch

    if not os.environ.get("OMP_NUM_THREADS"):
        torch.set_num_threads(max(1, torch.get_num_threads() // slots))
    named = os.environ.get("CUDA_VISIBLE_DEVICES")
    gpus = list(map(str, range(torch.cuda.device_count()))) if named is None else named.split(",")
    if gpus:
        dealt = (gpus[(slot * gpus_each + each) % len(gpus)] for each in range(min(gpus_each, len(gpus))))
        os.environ["CUDA_VISIBLE_DEVICES"] = ",".join(dealt)
