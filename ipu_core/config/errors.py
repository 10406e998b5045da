"""The error for a user's mistake."""

from __future__ import annotations

import difflib
from typing import Iterable


class InputError(Exception):
    """Bad settings or input. Each problem is shown as it is, without a traceback."""

    def __init__(self, *problems: str) -> None:
        super().__init__("\n".join(problems))
        self.problems = problems


def nearest(name: str, known: Iterable[str]) -> str | None:
    return next(iter(difflib.get_close_matches(name.lower(), list(known), n=1)), None)
