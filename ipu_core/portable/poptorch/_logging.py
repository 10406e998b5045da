"""PopTorch's logger."""

from __future__ import annotations

import logging
import os
import sys

logger = logging.getLogger("poptorch::python")

_LEVELS = {
    "TRACE": logging.DEBUG - 1,
    "DEBUG": logging.DEBUG,
    "INFO": logging.INFO,
    "WARN": logging.WARNING,
    "ERR": logging.ERROR,
    "OFF": logging.CRITICAL + 1,
}
_ALIASES: dict[object, str] = {**dict(enumerate(_LEVELS)), 6: "OFF", "TRACE_ALL": "TRACE", "DEBUG_IR": "DEBUG"}


def setLogLevel(level: str | int) -> None:
    """Takes "TRACE", "DEBUG", "INFO", "WARN", "ERR" or "OFF", or its place in that list."""
    name = _ALIASES.get(level, level)
    if name not in _LEVELS:
        raise ValueError(f"Unknown log level {level!r}. setLogLevel and POPTORCH_LOG_LEVEL take {', '.join(_LEVELS)}.")
    logger.setLevel(_LEVELS[name])
    if logger.level < logging.WARNING and not logger.hasHandlers():  # Python's last resort shows only warnings.
        logger.addHandler(logging.StreamHandler())


def setPopartLogLevel(level: str) -> None:
    """There is no PopART to log anything, so this only checks the name."""
    if not isinstance(level, str) or _ALIASES.get(level, level) not in _LEVELS:
        raise ValueError(f"Unknown log level {level!r}. setPopartLogLevel takes {', '.join(_LEVELS)}.")


class _Console(logging.Handler):
    """Writes to whatever standard error is at the time, in the SDK's layout."""

    def emit(self, record: logging.LogRecord) -> None:
        time = f"{logging.Formatter().formatTime(record, '%H:%M:%S')}.{int(record.msecs):03d}"
        print(f"[{time}] [{record.name}] [{record.levelname.lower()}] {self.format(record)}", file=sys.stderr)


_console = _Console()


def log_to_the_console() -> None:
    """For a program that imports `poptorch`, and so expects its messages however it has set up logging."""
    logger.handlers[:] = [_console]


def sdk_warning(text: str) -> None:
    """A remark on speed that the SDK makes. Only a program that imports `poptorch` is shown it."""
    logger.log(logging.WARNING if _console in logger.handlers else logging.INFO, text)


setLogLevel(os.environ.get("POPTORCH_LOG_LEVEL", "").upper() or "WARN")
