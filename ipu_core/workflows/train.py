"""Starting a run, and resuming one. Each returns an exit code, and imports torch only once the config is valid."""

from __future__ import annotations

import contextlib
import functools
import logging
from pathlib import Path
from typing import Any, Collection, Mapping, Sequence

from ipu_core import processes
from ipu_core.config import Config, InputError, load_config
from ipu_core.config.compose import importing_from
from ipu_core.config.resuming import PROCESS_COUNTS, changes_on_resume
from ipu_core.imports import import_for_good
from ipu_core.runs import outcome
from ipu_core.runs.folder import WEIGHTS, RunFolder, check_unused

from . import launch
from .reopen import Reopened

_log = logging.getLogger(__name__)


def checked_config(values: Mapping[str, Any]) -> Config:
    config = load_config(values, processes=None)
    launch.check_processes(config)
    return config


def check_new_run(path: Path, overrides: Sequence[str]) -> None:
    """Refuse a folder that is in use, and overrides that only a sweep reads."""
    if launch.detect().size == 1:  # Under a launcher, the first process checks once they have met.
        check_unused(path)
    for override in overrides:
        if override.lstrip("+").startswith("sweep."):
            raise InputError(f"{override} is for sweeps. Add -m.")


def start_run(config: Config, values: Mapping[str, Any], path: Path, overridden: Collection[str], cwd: str) -> int:
    """`overridden` names the keys that the user set, and `cwd` is the folder that has their modules."""
    return launch.in_every_process(config, functools.partial(_start, config, values, path, overridden, cwd))


def _start(config: Config, values: Mapping[str, Any], path: Path, overridden: Collection[str], cwd: str) -> int:
    run = import_for_good("ipu_core.training.run").run
    with importing_from(cwd, config):
        return run(config, values, launch.shared_folder(path), overridden)


def is_complete(reopened: Reopened) -> bool:
    """Whether a resume would have nothing to train. Raises InputError for overrides that a resume cannot take."""
    run, changes = reopened.run, changes_on_resume(reopened.original, reopened.config)
    has_results = {"steps", "val_loss", "val_accuracy"} <= set(run.summary)
    is_whole = run.summary.get("status") == "finished" and has_results and (run.path / WEIGHTS).exists()
    return is_whole and all(key.startswith(("require.", *PROCESS_COUNTS)) for key in changes)


def resume_run(reopened: Reopened, cwd: str) -> int:
    run, config = reopened.run, reopened.config
    if is_complete(reopened):
        limit = "early_stopping.patience" if run.summary.get("stopped_early") and config.early_stopping.patience else ""
        steps = run.summary["steps"]
        _log.info(f"{run.path} has already finished its {steps:,} steps. To go on, raise its {limit or 'epochs'}.")
        return outcome.finished_code(config.require, run.summary)
    launch.check_processes(config)
    return launch.in_every_process(config, functools.partial(_resume, reopened, cwd))


def _resume(reopened: Reopened, cwd: str) -> int:
    run, config = reopened.run, reopened.config
    opened = contextlib.closing(RunFolder(run.path, None)) if processes.is_first() else contextlib.nullcontext()
    with opened as folder, importing_from(cwd, config):
        resuming = import_for_good("ipu_core.training.resume")
        changes = changes_on_resume(reopened.original, config)
        return resuming.resume(run.path, folder, run.summary, config, reopened.values, changes)
