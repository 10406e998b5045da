"""PopTorch's logger."""

from __future__ import annotations

import logging
import os

logger = logging.getLogger("poptorch::python")

_LEVELS = {
    "TRACE": logging.DEBUG - 1,
    "DEBUG": logging.DEBUG,
    "INFO": logging.INFO,
    "WARN": logging.WARNING,
    "ERR": logging.ERROR,
    "OFF": logging.CRITICAL + 1,
}
_ALIASES: dict[object, str] = {**dict(enumerate(_LEVELS)), "TRACE_ALL": "TRACE", "DEBUG_IR": "DEBUG"}


def setLogLevel(level: str | int) -> None:
    """Takes "TRACE", "DEBUG", "INFO", "WARN", "ERR" or "OFF", or its place in that list."""
    name = _ALIASES.get(level, level)
    if name not in _LEVELS:
        raise ValueError(f"Unknown log level {level!r}. setLogLevel and POPTORCH_LOG_LEVEL take {', '.join(_LEVELS)}.")
    logger.setLevel(_LEVELS[name])
    if logger.level < logging.WARNING and not logger.hasHandlers():  # Python's last resort shows only warnings.
        logger.addHandler(logging.StreamHandler())


setLogLevel(os.environ.get("POPTORCH_LOG_LEVEL", "").upper() or "WARN")
