"""`ipu-core resume DIR [overrides]`, for a run or a sweep."""

from __future__ import annotations

import argparse
import os
from pathlib import Path
from typing import Sequence

from ipu_core.processes.signals import Interrupted, signals
from ipu_core.runs import outcome
from ipu_core.runs.progress import ConsoleHandler, logging_to
from ipu_core.sweeps.manifest import is_sweep
from ipu_core.sweeps.resume import resume_sweep
from ipu_core.workflows.reopen import reopen_to_resume
from ipu_core.workflows.train import resume_run

from .saved_runs import add_run_arguments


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
        with signals.noted(), logging_to(ConsoleHandler()):
            if is_sweep(path):
                return resume_sweep(path, given.overrides, given.trust_code)
            return resume_run(reopen_to_resume(given.run, given.overrides, given.trust_code), os.getcwd())
    except Interrupted as stop:
        print(f"{stop} The {'sweep' if is_sweep(path) else 'run'} is as it was: the same command resumes it.")
        return outcome.SIGNALLED + stop.signal_number
