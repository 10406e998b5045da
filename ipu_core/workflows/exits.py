"""Turning an error into a message and an exit code."""

from __future__ import annotations

import sys
import traceback

from ipu_core.config import InputError
from ipu_core.processes import ProcessFailed
from ipu_core.runs.outcome import BAD_INPUT, FAILED
from ipu_core.runs.storage import StorageError


def show_error(error: Exception) -> int:
    """Print it on standard error, with a traceback only if it is not one of ours. Returns the exit code."""
    if isinstance(error, InputError):
        for problem in error.problems:
            print(f"Error: {problem}", file=sys.stderr)
        return BAD_INPUT
    if isinstance(error, (StorageError, ProcessFailed)):
        print(f"Error: {error}", file=sys.stderr)
    else:
        traceback.print_exception(type(error), error, error.__traceback__)
    return FAILED
