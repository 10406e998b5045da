"""`ipu-core list [FOLDER]`"""

from __future__ import annotations

import argparse
import os
from pathlib import Path
from typing import Sequence

from ipu_core.config import InputError
from ipu_core.runs import outcome
from ipu_core.sweeps.text import printable

from .run_rows import rows_under
from .saved_runs import reserved_stdout

_HEADINGS = ("Run", "Status", "Steps", "Best score", "Notes")
_LONGEST_NOTE = 100


def list_runs(arguments: Sequence[str]) -> int:
    parser = argparse.ArgumentParser(
        prog="ipu-core list", description="Show the runs and the sweeps' jobs, with their status and best score."
    )
    parser.add_argument("folder", nargs="?", default=".", metavar="FOLDER", help="where to look (default: here)")
    folder = Path(os.path.expanduser(parser.parse_args(arguments).folder))
    if not os.path.isdir(folder):
        raise InputError(f"{printable(str(folder))} is no folder.")
    with reserved_stdout() as out:
        rows = [[printable(str(cell)) for cell in row] for row in rows_under(folder)]
        print(_table(rows) if rows else f"There are no runs in {printable(os.path.abspath(folder))}.", file=out)
    return outcome.FINISHED


def _table(rows: list[list[str]]) -> str:
    for row in rows:
        row[-1] = row[-1] if len(row[-1]) <= _LONGEST_NOTE else f"{row[-1][: _LONGEST_NOTE - 3]}..."
    columns = [(heading, *cells) for heading, cells in zip(_HEADINGS, zip(*rows)) if any(cells)]
    widths = [max(map(len, column)) for column in columns]
    return "\n".join("  ".join(map(str.ljust, line, widths)).rstrip() for line in zip(*columns))
