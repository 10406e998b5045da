"""The error for a user's mistake."""

from __future__ import annotations

import difflib
from typing import Collection, Iterable


class InputError(Exception):
    """Bad settings or input. Each problem is shown as it is, without a traceback."""

    def __init__(self, *problems: str) -> None:
        super().__init__("\n".join(problems))
        self.problems = problems


def nearest(name: str, known: Iterable[str]) -> str | None:
    return next(iter(difflib.get_close_matches(name.lower(), list(known), n=1)), None)


def no_such_score(monitor: str, known: Collection[str]) -> InputError:
    meant = next((name for name in known if name.startswith(monitor)), None) or nearest(monitor, known)
    hint = f" Did you mean {meant}?" if meant else ""
    return InputError(f"monitor={monitor} is no score of this run, which has {', '.join(known)}.{hint}")
