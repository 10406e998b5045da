"""Running one job of a sweep, in whichever process a launcher gives it. A job that has begun is resumed."""

from __future__ import annotations

import contextlib
import os
import signal
import time
import traceback
from pathlib import Path
from typing import Any, Iterator, Sequence

from hydra.core.hydra_config import HydraConfig
from hydra.core.utils import env_override

from ipu_core.config import InputError
from ipu_core.processes import ProcessFailed
from ipu_core.processes.signals import Interrupted, signals
from ipu_core.runs import outcome
from ipu_core.runs.folder import CONFIG, wait_until_free
from ipu_core.runs.progress import ConsoleHandler, logging_to
from ipu_core.runs.saved import SavedRun, open_run
from ipu_core.runs.storage import StorageError
from ipu_core.workflows.exits import show_error
from ipu_core.workflows.launch import require_one_process
from ipu_core.workflows.reopen import lay_over
from ipu_core.workflows.train import resume_run, start_run

from .manifest import Job, read_manifest
from .progress import heading, is_not_a_plan
from .results import record_failure

_SECONDS_FOR_A_REQUEUE = 20.0  # From SIGTERM to the signal on which submitit requeues.


def saved_job(job: Job) -> SavedRun:
    return open_run(job.path) if (job.path / CONFIG).exists() else SavedRun(job.path, job.values, {})


def work(job: Job, group: str, cwd: str, overrides: Sequence[str] = (), shows_plan: bool = True) -> int:
    """Returns the exit code. The sweep has already checked that the folder is the job's own, and trusted."""
    console = ConsoleHandler()
    if not shows_plan and not (job.path / CONFIG).exists():  # A resumed job's also says where it goes on from.
        console.addFilter(is_not_a_plan)
    in_group = {"WANDB_RUN_GROUP": os.environ.get("WANDB_RUN_GROUP") or group}
    with env_override(in_group), logging_to(console):
        try:
            return _start_or_resume(job, cwd, overrides)
        except Exception as error:
            code = show_error(error)
            if isinstance(error, (InputError, StorageError, ProcessFailed)):
                record_failure(job, str(error).replace("\n", " "), code)
            else:
                record_failure(job, f"{type(error).__name__}: {error}", code, traceback.format_exc())
            return code


def _start_or_resume(job: Job, cwd: str, overrides: Sequence[str]) -> int:
    require_one_process("A sweep's job")
    with signals.stopping_at_once():
        wait_until_free(job.path)  # The job of a sweep that was killed may still be writing its checkpoint.
    reopened = lay_over(saved_job(job), overrides, trust_code=True)
    if reopened.run.summary:
        return resume_run(reopened, cwd)
    config = reopened.config.reopening(None)  # A new job has saved nothing to read back.
    code = start_run(config, reopened.values, job.path, job.overridden | reopened.typed, cwd)
    if code == outcome.REQUIREMENT_MISSED and not (job.path / CONFIG).exists():
        record_failure(job, "It missed a requirement before training.", code)
    return code


def work_for_launcher(sweep_folder: Path, in_sweeps_process: bool, composed: Any) -> int:
    """The task that a launcher other than ours is given."""
    settings, sweep = HydraConfig.get(), read_manifest(sweep_folder)
    job = next(job for job in sweep.jobs if job.path == Path(settings.runtime.output_dir) and not job.problems)
    print(f"\n{heading(job)}", flush=True)
    if in_sweeps_process:
        code = work(job, sweep.group, settings.runtime.cwd, shows_plan=sweep.shows_plan_of(job))
        signals.raise_if_received()
        return code
    with signals.noted(), _requeueing_after_a_checkpoint():
        try:
            return work(job, sweep.group, settings.runtime.cwd)
        except Interrupted as stop:
            return outcome.SIGNALLED + stop.signal_number


@contextlib.contextmanager
def _requeueing_after_a_checkpoint() -> Iterator[None]:
    """submitit's handler requeues the job and exits at once. So it is held back until the run has stopped."""
    number = getattr(signal, f"SIG{os.environ.get('SUBMITIT_PREEMPT_SIGNAL', 'USR2')}")
    requeue, was_asked = signal.getsignal(number), []
    if not callable(requeue):
        yield
        return

    def stop(*_: Any) -> None:
        was_asked.append(True)
        signal.raise_signal(signal.SIGTERM)

    signal.signal(number, stop)
    try:
        yield
        deadline = time.monotonic() + _SECONDS_FOR_A_REQUEUE
        while signals.received == signal.SIGTERM and not was_asked and time.monotonic() < deadline:
            time.sleep(0.1)
    finally:
        signal.signal(number, requeue)
    if was_asked:
        requeue(number, None)
