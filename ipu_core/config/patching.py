"""Replacing a method of Hydra's for a while, where it offers no hook."""

from __future__ import annotations

import contextlib
from typing import Any, Iterator


@contextlib.contextmanager
def replaced(owner: type, name: str, method: Any) -> Iterator[None]:
    """Like `unittest.mock.patch.object`, which is slow to import."""
    before = vars(owner)[name]
    setattr(owner, name, method)
    try:
        yield
    finally:
        setattr(owner, name, before)
