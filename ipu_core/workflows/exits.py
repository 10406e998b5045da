"""Exit codes, and how a user's mistake is shown."""

from __future__ import annotations

import sys

from ipu_core.config import InputError
from ipu_core.runs.outcome import BAD_INPUT, FAILED, FINISHED, SIGNALLED

__all__ = ["BAD_INPUT", "FAILED", "FINISHED", "SIGNALLED", "fail", "refuse"]


def refuse(error: InputError) -> int:
    for problem in error.problems:
        print(f"Error: {problem}", file=sys.stderr)
    return BAD_INPUT


def fail(error: Exception) -> int:
    print(f"Error: {error}", file=sys.stderr)
    return FAILED
