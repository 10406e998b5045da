"""Names from a user's files, as they go into a message."""

from __future__ import annotations

import os
import re

_UNPRINTABLE = re.compile(r"[\x00-\x1f\x7f-\x9f\ud800-\udfff]")


def printable(name: str | os.PathLike[str]) -> str:
    """A file's name, safe for a log even if it holds control characters or is not UTF-8."""
    return _UNPRINTABLE.sub(lambda match: ascii(match[0])[1:-1], os.fspath(name))
