"""Exit codes, and how a user's mistake is shown."""

from __future__ import annotations

import sys

from ipu_core.config import InputError

FINISHED = 0
FAILED = 1
BAD_INPUT = 2
REQUIREMENT_MISSED = 3
SIGNALLED = 128


def refuse(error: InputError) -> int:
    for problem in error.problems:
        print(f"Error: {problem}", file=sys.stderr)
    return BAD_INPUT
