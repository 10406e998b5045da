"""`ipu-core report DIR...`"""

from __future__ import annotations

import argparse
import os
import sys
from pathlib import Path
from typing import Sequence

from ipu_core.config import InputError
from ipu_core.runs import outcome
from ipu_core.sweeps.manifest import Job, is_sweep
from ipu_core.sweeps.report import tables
from ipu_core.sweeps.report.baseline import with_baseline
from ipu_core.sweeps.report.comparison import compare
from ipu_core.sweeps.report.files import FIGURES, FILES, write_report
from ipu_core.sweeps.results import find_jobs, result_of
from ipu_core.sweeps.text import printable

_WRITTEN = f"{', '.join(FILES)} and {FIGURES}/"


def report(arguments: Sequence[str]) -> int:
    parser = argparse.ArgumentParser(
        prog="ipu-core report", description="Compare runs: a row for each group that differs only in its seed."
    )
    parser.add_argument("folders", nargs="+", type=_folder, metavar="DIR", help="a run, a sweep, or a folder of them")
    parser.add_argument(
        "--baseline",
        action="append",
        metavar="KEY=VALUE",
        help="compare the rows seed by seed with those that have this setting, such as precision=fp32",
    )
    parser.add_argument("--scores", metavar="NAME,...", help="show and draw just these, such as val_f1,test_f1")
    parser.add_argument("--json", action="store_true", help="print one JSON list, with an object for each row")
    parser.add_argument(
        "--output", "-o", type=_folder, help=f"a folder for {_WRITTEN} (default: DIR, if that is one sweep)"
    )
    parser.add_argument("--overwrite", action="store_true", help="replace a report that --output already has")
    options = parser.parse_intermixed_args(arguments)
    folders, output = options.folders, options.output
    jobs = {os.path.realpath(job.path): job for folder in folders for job in _jobs_in(folder)}
    if output:
        _check_output(output, options.overwrite)
    elif len(folders) == 1 and is_sweep(folders[0]) and os.access(folders[0], os.W_OK):
        output = folders[0]
    comparison = compare([result_of(job) for job in jobs.values()])
    if options.scores is not None:
        comparison = comparison.showing([name.strip() for name in options.scores.split(",")])
    if options.baseline:
        comparison = with_baseline(comparison, options.baseline)
    note = f"--output FOLDER writes this as {_WRITTEN}."
    try:
        note = write_report(comparison, ", ".join(each.name for each in folders), output) if output else note
    finally:  # A full disk need not cost the table.
        print(tables.as_json(comparison) if options.json else tables.as_terminal(comparison) + "\n")
    print(printable(note), file=sys.stderr if options.json else sys.stdout)
    return outcome.FINISHED


def _folder(text: str) -> Path:
    return Path(os.path.abspath(os.path.expanduser(text)))


def _jobs_in(folder: Path) -> list[Job]:
    jobs = list(find_jobs(folder))
    if not jobs:
        raise InputError(f"{folder} {'holds no run' if os.path.isdir(folder) else 'is no folder'}.")
    return jobs


def _check_output(output: Path, overwrite: bool) -> None:
    nearest = next(folder for folder in (output, *output.parents) if os.path.lexists(folder))
    if not os.path.isdir(nearest) or not os.access(nearest, os.W_OK):
        raise InputError(f"Cannot write to {output}: {nearest} is not a writable folder. Give another --output.")
    if not os.path.isdir(output) and output.suffix in {".pdf", *(Path(name).suffix for name in FILES)}:
        raise InputError(f"--output takes a folder, for {_WRITTEN}, and not a file such as {output.name}.")
    for name in (*FILES, FIGURES):
        if os.path.lexists(output / name) and not overwrite:
            raise InputError(f"{output / name} exists. Add --overwrite, or give another --output.")
