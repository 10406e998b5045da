"""`ipu-core resume RUN [overrides]`"""

from __future__ import annotations

import argparse
import contextlib
import logging
import os
from typing import Sequence

from ipu_core.config import InputError
from ipu_core.config.resuming import changes_on_resume
from ipu_core.runs import outcome
from ipu_core.runs.folder import WEIGHTS, RunFolder
from ipu_core.runs.progress import ConsoleHandler, logging_to
from ipu_core.runs.storage import StorageError
from ipu_core.trainers.interruption import Interrupted, signals

from . import exits
from .own_folder import importing_from
from .reopening import Reopened, add_run_arguments, reopen

_log = logging.getLogger(__name__)


def resume(arguments: Sequence[str]) -> int:
    parser = argparse.ArgumentParser(prog="ipu-core resume", description="Continue a run from its last checkpoint.")
    add_run_arguments(parser)
    parser.add_argument("overrides", nargs="*", metavar="KEY=VALUE", help="such as epochs=20 or optimizer.lr=0.001")
    given = parser.parse_intermixed_args(arguments)
    try:
        with signals.noted(), logging_to(ConsoleHandler()):
            return _resume(reopen(given.run, given.overrides, given.trust_code))
    except InputError as error:
        return exits.refuse(error)
    except StorageError as error:
        return exits.fail(error)
    except Interrupted as stop:
        print(f"{stop} The run is as it was: the same command resumes it.")
        return exits.SIGNALLED + stop.signal_number


def _resume(reopened: Reopened) -> int:
    run, config = reopened.run, reopened.config
    changes = changes_on_resume(reopened.original, config)
    is_whole = run.summary.get("status") == "finished" and (run.path / WEIGHTS).exists()
    if is_whole and all(key.startswith("require.") for key in changes):
        _log.info(f"{run.path} has already finished its {run.summary['steps']:,} steps. To go on, raise its epochs.")
        return outcome.finished_code(config.require, run.summary)
    with contextlib.closing(RunFolder(run.path, None)) as folder, importing_from(os.getcwd(), config):
        from ipu_core.trainers import resume as resuming

        return resuming.resume(folder, run.summary, config, reopened.values, changes)
