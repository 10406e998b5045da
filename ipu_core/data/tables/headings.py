"""Finding a table's columns by name, and the limits that every format shares."""

from __future__ import annotations

import collections
import re
from typing import Sequence

from ipu_core.config import InputError
from ipu_core.data.classes import as_seen

from .column import quoted

MOST_COLUMNS = 25_000
BLOCK_BYTES = 2**22  # What is parsed at a time, and so the limit on a row.


def heading_key(name: str) -> str:
    """The same for headings that differ only in case, spaces and underscores."""
    return re.sub(r"[\s_]+", " ", as_seen(name).casefold())


def check_headings(names: Sequence[str], place: str) -> None:
    if len(names) > MOST_COLUMNS:
        raise InputError(f"{place} has {len(names):,} columns. The limit is {MOST_COLUMNS:,}.")
    for name, count in collections.Counter(names).items():
        if count > 1:
            raise InputError(f"{place} has {count} columns headed {quoted(name)}. Give each its own heading.")
