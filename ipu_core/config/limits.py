"""Limits on sizes that would hang a command or exhaust the memory. Those of single keys are in the schema."""

from __future__ import annotations

import os
from typing import IO, Any

import yaml

from .errors import InputError

MOST_JOBS = 10_000
MOST_LEVELS = 32
MOST_VALUES = 100_000
MOST_INTERPOLATIONS = 2_000


def check_yaml(content: bytes | IO[bytes], name: object, saved: bool = False) -> None:
    """Refuses YAML that is too deep or too large with its aliases expanded. It builds nothing, so it is quick.

    A file that we `saved` joins many others, and is allowed more.
    """
    most_levels, most_values = (2 * MOST_LEVELS, 100 * MOST_VALUES) if saved else (MOST_LEVELS, MOST_VALUES)
    anchored: dict[str, tuple[int, int]] = {}  # Each anchor's values and levels.
    parents: list[list[Any]] = []  # Each open collection's anchor, the count before it, and its levels so far.
    count = 0
    for event in yaml.parse(content, getattr(yaml, "CSafeLoader", yaml.SafeLoader)):
        values, levels = 1, 0
        if isinstance(event, yaml.CollectionStartEvent):
            parents.append([event.anchor, count, 1])
        elif isinstance(event, yaml.CollectionEndEvent):
            anchor, before, levels = parents.pop()
            values, anchored[anchor] = 0, (count - before, levels)
        elif isinstance(event, yaml.AliasEvent):
            if any(parent[0] == event.anchor for parent in parents):
                raise InputError(f"In {name}, the alias *{event.anchor} is inside the value that it stands for.")
            values, levels = anchored.get(str(event.anchor), (1, 0))
        count += values
        if parents:
            parents[-1][2] = max(parents[-1][2], levels + 1)
        if len(parents) + levels > most_levels:
            raise InputError(f"{name} is nested too deeply. The limit is {most_levels} levels.")
        if count > most_values:
            raise InputError(f"{name} has too many values, with its aliases expanded. The limit is {most_values:,}.")


def check_memory(needed: int, what: str, remedy: str) -> None:
    """`needed` is a lower bound in bytes, so nothing that could run is refused."""
    memory = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
    if needed > memory:
        raise InputError(
            f"{what} would take at least {needed / 2**30:,.0f} GiB, but this machine has {memory / 2**30:,.0f} GiB "
            f"of memory. {remedy}"
        )
