"""One job of a sweep, in whichever process a launcher gives it. It goes on from whatever its folder has."""

from __future__ import annotations

import contextlib
import logging
import os
import signal
import time
import traceback
from pathlib import Path
from typing import Any, Iterator, Sequence

from hydra.core.hydra_config import HydraConfig
from hydra.core.utils import env_override

from ipu_core import processes
from ipu_core.config import InputError
from ipu_core.config.compose import importing_from
from ipu_core.config.resuming import changes_on_resume
from ipu_core.imports import import_for_good
from ipu_core.processes.signals import Interrupted, signals
from ipu_core.runs import outcome
from ipu_core.runs.folder import CONFIG, WEIGHTS, RunFolder, wait_until_free
from ipu_core.runs.progress import ConsoleHandler, logging_to
from ipu_core.runs.saved import SavedRun, open_run
from ipu_core.runs.storage import StorageError
from ipu_core.workflows import exits
from ipu_core.workflows import launch as launches
from ipu_core.workflows.reopen import Reopened, lay_over

from .manifest import Job, read_manifest
from .progress import heading
from .results import record_failure

_SECONDS_FOR_A_REQUEUE = 20.0  # From SIGTERM to the signal on which submitit requeues.

_log = logging.getLogger(__name__)


def saved_job(job: Job) -> SavedRun:
    return open_run(job.path) if (job.path / CONFIG).exists() else SavedRun(job.path, job.values, {})


def work(job: Job, group: str, cwd: str, overrides: Sequence[str] = ()) -> int:
    """Returns the exit code. The sweep has seen to it that the folder is the job's own, and trusted."""
    in_group = {"WANDB_RUN_GROUP": os.environ.get("WANDB_RUN_GROUP") or group}
    with env_override(in_group), logging_to(ConsoleHandler()):
        try:
            return _start_or_resume(job, cwd, overrides)
        except InputError as error:
            record_failure(job, " ".join(error.problems), exits.BAD_INPUT)
            return exits.refuse(error)
        except StorageError as error:
            record_failure(job, str(error), exits.FAILED)
            return exits.fail(error)
        except Exception as error:
            record_failure(job, f"{type(error).__name__}: {error}", exits.FAILED, traceback.format_exc())
            traceback.print_exc()
            return exits.FAILED


def _start_or_resume(job: Job, cwd: str, overrides: Sequence[str]) -> int:
    launches.require_one_process("A sweep's job")
    with signals.stopping_at_once():
        wait_until_free(job.path)  # The job of a sweep that was killed may still be writing its checkpoint.
    reopened = lay_over(saved_job(job), overrides, trust_code=True)
    if reopened.run.summary:
        return resume_run(reopened, cwd)

    from ipu_core.training.run import run

    with importing_from(cwd, reopened.config):
        code = run(reopened.config, reopened.values, job.path, job.overridden | reopened.typed)
    if code == outcome.REQUIREMENT_MISSED and not (job.path / CONFIG).exists():
        record_failure(job, "It missed a requirement before training.", code)
    return code


def is_complete(reopened: Reopened) -> bool:
    """Whether a resume would have nothing to train. It refuses overrides that a resume cannot take."""
    run, changes = reopened.run, changes_on_resume(reopened.original, reopened.config)
    has_results = {"steps", "val_loss", "val_accuracy"} <= set(run.summary)
    is_whole = run.summary.get("status") == "finished" and has_results and (run.path / WEIGHTS).exists()
    return is_whole and all(key.startswith("require.") for key in changes)


def resume_run(reopened: Reopened, cwd: str) -> int:
    run, config = reopened.run, reopened.config
    if is_complete(reopened):
        _log.info(f"{run.path} has already finished its {run.summary['steps']:,} steps. To go on, raise its epochs.")
        return outcome.finished_code(config.require, run.summary)
    launches.check_replicas(config)

    def go_on() -> int:
        opened = contextlib.closing(RunFolder(run.path, None)) if processes.is_first() else contextlib.nullcontext()
        with opened as folder, importing_from(cwd, config):
            resuming = import_for_good("ipu_core.training.resume")
            changes = changes_on_resume(reopened.original, config)
            return resuming.resume(run.path, folder, run.summary, config, reopened.values, changes)

    return launches.in_every_process(config, go_on)


def work_for_launcher(sweep_folder: Path, in_sweeps_process: bool, composed: Any) -> int:
    """The task that a launcher other than ours is given."""
    settings, sweep = HydraConfig.get(), read_manifest(sweep_folder)
    job = next(job for job in sweep.jobs if job.path == Path(settings.runtime.output_dir) and not job.problems)
    print(f"\n{heading(job)}", flush=True)
    if in_sweeps_process:
        code = work(job, sweep.group, settings.runtime.cwd)
        signals.raise_if_received()
        return code
    with signals.noted(), _requeueing_after_a_checkpoint():
        try:
            return work(job, sweep.group, settings.runtime.cwd)
        except Interrupted as stop:
            return exits.SIGNALLED + stop.signal_number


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
