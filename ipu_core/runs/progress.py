"""Showing how far a run is: a bar on a terminal, and plain lines elsewhere."""

from __future__ import annotations

import contextlib
import logging
import sys
import time
from pathlib import Path
from typing import Any, Iterator, Mapping

from tqdm import tqdm

from ipu_core import processes

_SECONDS_BETWEEN_LINES = 10.0

_log = logging.getLogger(__name__)


class ConsoleHandler(logging.Handler):
    """Prints above the progress bar, if there is one. Warnings and errors go to standard error."""

    def emit(self, record: logging.LogRecord) -> None:
        if not processes.is_first() and not record.exc_info:  # Only a traceback is another process's own to show.
            return
        if getattr(record, "was_shown", False):  # By a process that this one started.
            return
        stream = sys.stderr if record.levelno >= logging.WARNING else sys.stdout
        with contextlib.suppress(BrokenPipeError):  # As under `| head`: the run folder is the record.
            tqdm.write(self.format(record), file=stream)
            stream.flush()


@contextlib.contextmanager
def logging_to(handler: logging.Handler) -> Iterator[None]:
    logger = logging.getLogger("ipu_core")
    level, propagate = logger.level, logger.propagate
    logger.setLevel(logging.INFO)
    logger.propagate = False
    logger.addHandler(handler)
    try:
        yield
    finally:
        logger.removeHandler(handler)
        logger.setLevel(level)
        logger.propagate = propagate
        handler.close()


class _LogFile(logging.FileHandler):
    """A full disk is reported by the writes that matter, and not with a traceback for each message."""

    def emit(self, record: logging.LogRecord) -> None:
        with contextlib.suppress(OSError):
            super().emit(record)

    def handleError(self, record: logging.LogRecord) -> None:
        if not isinstance(sys.exc_info()[1], OSError):
            super().handleError(record)

    def close(self) -> None:
        with contextlib.suppress(OSError):
            super().close()


def log_file(path: Path) -> logging.Handler:
    handler = _LogFile(path, encoding="utf-8", delay=True)
    handler.setFormatter(logging.Formatter("%(asctime)s %(message)s", "%Y-%m-%d %H:%M:%S"))
    return handler


def throughput(samples_per_second: float) -> str:
    return f"{samples_per_second:{',.0f' if samples_per_second >= 100 else '.3g'}} samples/s"


class Progress:
    def __init__(self, total_steps: int, style: str, steps_done: int = 0) -> None:
        self._total = total_steps
        self._next_line = 0.0
        self._pause = 0.0 if style == "calls" else _SECONDS_BETWEEN_LINES
        wants_bar = style == "bar" or (style == "auto" and sys.stdout.isatty())
        self._bar = (
            tqdm(total=total_steps, initial=steps_done, unit="step", file=sys.stdout, leave=False, dynamic_ncols=True)
            if wants_bar and processes.is_first()
            else None
        )

    def show(self, line: Mapping[str, Any]) -> None:
        if self._bar is not None:
            self._bar.set_postfix_str(f"loss {line['train_loss']:.3f}", refresh=False)
            self._bar.update(line["step"] - self._bar.n)
        elif time.monotonic() >= self._next_line:
            self._next_line = time.monotonic() + self._pause
            parts = [f"step {line['step']}/{self._total}"]
            parts += [f"{name} {value:.4f}" for name, value in line.items() if name.startswith("train_")]
            parts += [f"lr {line['lr']:.3g}", f"epoch {line['epoch'] + 1}"]
            parts += [throughput(line["samples_per_second"]), f"{line['step_seconds']:.3g} s/step"]
            parts += [f"{line['data_wait_share']:.0%} waiting for data"] if "data_wait_share" in line else []
            _log.info("  ".join(parts))

    def close(self) -> None:
        if self._bar is not None:
            self._bar.close()
