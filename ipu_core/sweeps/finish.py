"""How a sweep ends, be it new or resumed: with its report and its exit code."""

from __future__ import annotations

import contextlib
import logging
import shlex
from typing import Mapping, Sequence

from ipu_core.config import InputError, load_config
from ipu_core.processes.signals import signals
from ipu_core.runs import outcome
from ipu_core.runs.storage import StorageError

from .manifest import Manifest
from .report import tables
from .report.comparison import compare
from .report.files import write_report
from .results import NOT_STARTED, SKIPPED, result_of, worst_code

_log = logging.getLogger(__name__)


def conclude(sweep: Manifest, codes: Mapping[int, int], resume_arguments: Sequence[str] = ()) -> int:
    """Report, and return the exit code. `codes` are those that this process saw. The others come from the disk."""
    results = [result_of(job) for job in sweep.jobs]
    comparison = compare(results)
    _log.info(f"\n{tables.as_terminal(comparison)}\n")
    was_cut_short = sweep.settings.stop_on_failure and any(codes.values())  # The jobs not started did not fail.
    counted = [
        codes.get(job.number, result.exit_code)
        for job, result in zip(sweep.jobs, results)
        if not (job.problems and sweep.settings.skip_impossible)
        and not (was_cut_short and result.status == NOT_STARTED and job.number not in codes)
    ]
    try:
        _log.info(write_report(comparison, sweep.path.name, sweep.path))
    except StorageError as error:
        _log.error(f"Error: {error}")
        counted.append(outcome.FAILED)
    if any(result.status not in ("finished", "diverged", SKIPPED) for result in results):
        _log.info(f"To go on: {_resume_command(sweep)} {shlex.join(resume_arguments)}".rstrip())
    if signals.received:
        return outcome.SIGNALLED + signals.received
    return worst_code(counted or [outcome.BAD_INPUT])


def _resume_command(sweep: Manifest) -> str:
    commands = [f"ipu-core resume {shlex.quote(str(sweep.path))}"]
    for job in sweep.jobs:
        with contextlib.suppress(InputError):
            commands.append(outcome.resume_command(sweep.path, load_config(job.values)))
    return max(commands, key=len)  # With --trust-code, if any job needs that.
