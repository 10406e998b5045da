"""Finishing a sweep: resuming the jobs that have begun, and running the rest."""

from __future__ import annotations

import contextlib
import dataclasses
import functools
import logging
import os
from pathlib import Path
from typing import Sequence

from hydra.core.override_parser.overrides_parser import OverridesParser

from ipu_core.config import InputError, hydra_errors
from ipu_core.config.parse import parse_section
from ipu_core.config.schema import Sweep
from ipu_core.runs import outcome
from ipu_core.runs.folder import RunFolder
from ipu_core.workflows.launch import check_processes, require_one_process
from ipu_core.workflows.reopen import Reopened, lay_over
from ipu_core.workflows.train import is_complete

from . import jobs
from .finish import conclude
from .manifest import MANIFEST, Job, Manifest, read_manifest
from .processes import Processes
from .results import find_jobs
from .running import Task, imports_of, run_jobs

_CHANGEABLE_IN_SWEEPS = ("sweep.jobs", "sweep.stop_on_failure")

_log = logging.getLogger(__name__)


def resume_sweep(path: Path, overrides: Sequence[str], trust_code: bool) -> int:
    require_one_process("Resuming a sweep")
    with contextlib.closing(RunFolder(path, None)):
        return _resume_sweep(_open_sweep(path), overrides, trust_code)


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
    tasks: list[tuple[Job, Task]] = []
    codes, configs = {}, []
    for job, reopened in _reopen_all(sweep, overrides, trust_code):
        if is_complete(reopened):
            missed = outcome.missed_requirements(reopened.config.require, reopened.run.summary)
            codes[job.number] = outcome.REQUIREMENT_MISSED if missed else outcome.FINISHED
        elif overrides or reopened.run.summary.get("status") != "diverged":  # Unchanged, it would diverge again.
            shows_plan = sweep.shows_plan_of(job) or not tasks
            tasks.append((job, functools.partial(jobs.work, job, sweep.group, os.getcwd(), overrides, shows_plan)))
            configs.append(reopened.config)
    _log.info(f"{len(tasks)} of the sweep's {len(sweep.jobs)} jobs are left to run.")
    if not sweep.lists_all:
        _log.warning("Warning: this sweep may have had more jobs to come. Only those that it had proposed are resumed.")
    if tasks:
        with contextlib.closing(Processes()) as processes:
            processes.preload([jobs.__name__, *imports_of(configs)])
            codes.update(run_jobs(processes, sweep, tasks, configs))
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
            if not is_complete(reopened):
                check_processes(reopened.config)
            opened.append((job, reopened))
        except InputError as error:
            refused.setdefault(" ".join(error.problems), []).append(str(job.number))
    if refused:
        raise InputError(*(f"Job {', '.join(numbers)}: {problem}" for problem, numbers in refused.items()))
    return opened


def _changed(settings: Sweep, overrides: Sequence[str]) -> Sweep:
    values = dataclasses.asdict(settings)
    with hydra_errors.explained():
        for each in OverridesParser.create().parse_overrides(list(overrides)):
            if each.key_or_group not in _CHANGEABLE_IN_SWEEPS or each.is_sweep_override():
                raise InputError(f"{each.input_line}: a resume can set only {' and '.join(_CHANGEABLE_IN_SWEEPS)}.")
            values[each.key_or_group.partition(".")[2]] = each.value()
    return parse_section(Sweep, "sweep", values)
