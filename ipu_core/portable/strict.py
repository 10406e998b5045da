"""Strict mode: the emulation refuses what Graphcore's SDK refuses. Without it, each kind of breach warns once."""

from __future__ import annotations

import contextlib
import logging
import os
from typing import Iterator, NamedTuple

VARIABLE = "IPU_CORE_STRICT"
_SPELLINGS = {"": False, "0": False, "false": False, "1": True, "true": True}

_log = logging.getLogger(__name__)
_requested = False
_warned: set[str] = set()


class Breach(NamedTuple):
    """One of the SDK's rules that a program breaks."""

    kind: str
    text: str


def request(strict: bool) -> None:
    """Apply a run's `ipu.strict`, and let that run warn afresh. False does not override the environment."""
    global _requested
    _requested = strict
    _warned.clear()


def is_on() -> bool:
    value = os.environ.get(VARIABLE, "")
    if value.lower() not in _SPELLINGS:
        raise ValueError(f"{VARIABLE} must be 1 or 0, not {value!r}.")
    return _requested or _SPELLINGS[value.lower()]


def breach(kind: str, error: Exception) -> None:
    """Report something that would fail on the SDK: raise `error` in strict mode, and otherwise warn and return."""
    if is_on():
        raise error
    text = getattr(error, "message", error)  # TensorFlow's errors add a traceback to their text.
    warn_once(f"Warning: this would fail on Graphcore's SDK, and strict mode refuses it. {text}", kind)


def warn_once(warning: str, kind: str | None = None) -> None:
    """A model is traced several times in a run, and each trace finds the same."""
    if (kind or warning) not in _warned:
        _warned.add(kind or warning)
        _log.warning(warning)


@contextlib.contextmanager
def without_warnings() -> Iterator[None]:
    """For a rehearsal, whose warnings the real compilation gives later."""
    before, _log.disabled = set(_warned), True
    try:
        yield
    finally:
        _warned.intersection_update(before)
        _log.disabled = False
