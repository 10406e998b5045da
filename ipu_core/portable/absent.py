"""The error for a name that the SDK may have and the emulation does not."""

from __future__ import annotations

from typing import Callable, NoReturn


def absent_from(module: str, page: str = "docs/compatibility.md") -> Callable[[str], NoReturn]:
    """A module's `__getattr__`, so that a missing name is not taken for a fault of the program."""

    def look_up(name: str) -> NoReturn:
        raise AttributeError(f"{module}.{name} is not in ipu-core's emulation of {module}. {page} lists what is.")

    return look_up
