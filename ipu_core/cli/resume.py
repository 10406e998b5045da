"""`ipu-core resume DIR [overrides]`, for a run or a sweep."""

from __future__ import annotations

import argparse
import contextlib
import dataclasses
import functools
import logging
import os
from pathlib import Path
from typing import Sequence

from hydra.core.override_parser.overrides_parser import OverridesParser
from hydra.errors import HydraException

from ipu_core.config import InputError, hydra_errors
from ipu_core.config.parse import parse_section
from ipu_core.config.schema import Sweep
from ipu_core.processes.signals import Interrupted, signals
from ipu_core.runs import outcome
from ipu_core.runs.folder import RunFolder
from ipu_core.runs.progress import ConsoleHandler, logging_to
from ipu_core.runs.storage import StorageError
from ipu_core.sweeps import jobs
from ipu_core.sweeps.finish import conclude
from ipu_core.sweeps.manifest import MANIFEST, Job, Manifest, is_sweep, read_manifest
from ipu_core.sweeps.processes import Processes
from ipu_core.sweeps.results import find_jobs
from ipu_core.sweeps.running import imports_of, run_jobs
from ipu_core.workflows import exits
from ipu_core.workflows import launch as launches
from ipu_core.workflows.reopen import Reopened, add_run_arguments, lay_over, reopen

_CHANGEABLE_IN_SWEEPS = ("sweep.jobs", "sweep.stop_on_failure")

_log = logging.getLogger(__name__)


def resume(arguments: Sequence[str]) -> int:
    parser = argparse.ArgumentParser(
        prog="ipu-core resume",
        description="Continue a run from its last checkpoint. Given a sweep's folder, finish all of its jobs.",
    )
    add_run_arguments(parser)
    parser.add_argument("overrides", nargs="*", metavar="KEY=VALUE", help="such as epochs=20 or optimizer.lr=0.001")
    given = parser.parse_intermixed_args(arguments)
    path = Path(os.path.abspath(given.run.expanduser()))
    try:
        with signals.noted():
            if is_sweep(path):
                launches.require_one_process("Resuming a sweep")
                with logging_to(ConsoleHandler()), contextlib.closing(RunFolder(path, None)):
                    return _resume_sweep(_open_sweep(path), given.overrides, given.trust_code)
            with logging_to(ConsoleHandler()):
                return jobs.resume_run(reopen(given.run, given.overrides, given.trust_code), os.getcwd())
    except InputError as error:
        return exits.refuse(error)
    except StorageError as error:
        return exits.fail(error)
    except Interrupted as stop:
        print(f"{stop} The {'sweep' if is_sweep(path) else 'run'} is as it was: the same command resumes it.")
        return exits.SIGNALLED + stop.signal_number


def _open_sweep(path: Path) -> Manifest:
    if (path / MANIFEST).exists():
        return read_manifest(path)
    found = [dataclasses.replace(job, number=number) for number, job in enumerate(find_jobs(path))]
    if not found:
        raise InputError(f"The sweep {path} has no list of its jobs, and started none. Run its command again.")
    return Manifest(path, parse_section(Sweep, "sweep", {}), path.name, False, found)


def _resume_sweep(sweep: Manifest, arguments: Sequence[str], trust_code: bool) -> int:
    overrides = [each for each in arguments if not each.startswith("sweep.")]
    hydra_errors.check_option_names(arguments)
    sweep.settings = _changed(sweep.settings, [each for each in arguments if each not in overrides])
    codes, tasks, configs = {}, [], []
    for job, reopened in _reopen_all(sweep, overrides, trust_code):
        if jobs.is_complete(reopened):
            missed = outcome.missed_requirements(reopened.config.require, reopened.run.summary)
            codes[job.number] = outcome.REQUIREMENT_MISSED if missed else outcome.FINISHED
        elif overrides or reopened.run.summary.get("status") != "diverged":  # Unchanged, it would diverge again.
            tasks.append((job, functools.partial(jobs.work, job, sweep.group, os.getcwd(), overrides)))
            configs.append(reopened.config)
    _log.info(f"{len(tasks)} of the sweep's {len(sweep.jobs)} jobs are left to run.")
    if not sweep.lists_all:
        _log.warning("Warning: this sweep may have had more jobs to come. Only those that it had proposed are resumed.")
    if tasks:
        with contextlib.closing(Processes()) as processes:
            processes.preload([jobs.__name__, *imports_of(configs)])
            codes.update(run_jobs(processes, sweep, tasks))
    return conclude(sweep, codes, arguments)


def _reopen_all(sweep: Manifest, overrides: Sequence[str], trust_code: bool) -> list[tuple[Job, Reopened]]:
    """Every job is checked, as a run would be, before the first one starts."""
    opened = []
    refused: dict[str, list[str]] = {}
    for job in (job for job in sweep.jobs if not job.problems):
        try:
            if sweep.path.resolve() not in job.path.resolve().parents and not trust_code:
                raise InputError(f"Its folder {job.path} is outside the sweep's. To write there, add --trust-code.")
            reopened = lay_over(jobs.saved_job(job), overrides, trust_code)
            jobs.is_complete(reopened)
            opened.append((job, reopened))
        except InputError as error:
            refused.setdefault(" ".join(error.problems), []).append(str(job.number))
    if refused:
        raise InputError(*(f"Job {', '.join(numbers)}: {problem}" for problem, numbers in refused.items()))
    return opened


def _changed(settings: Sweep, overrides: Sequence[str]) -> Sweep:
    values = dataclasses.asdict(settings)
    try:
        for each in OverridesParser.create().parse_overrides(list(overrides)):
            if each.key_or_group not in _CHANGEABLE_IN_SWEEPS or each.is_sweep_override():
                raise InputError(f"{each.input_line}: a resume can set only {' and '.join(_CHANGEABLE_IN_SWEEPS)}.")
            values[each.key_or_group.partition(".")[2]] = each.value()
    except HydraException as error:
        raise hydra_errors.explain(error) from error
    return parse_section(Sweep, "sweep", values)
