"""Stopping a run on SIGINT or SIGTERM: at once while there is nothing to lose, and otherwise between calls."""

from __future__ import annotations

import contextlib
import os
import signal
import time
from typing import Iterator

_SIGNALS = (signal.SIGINT, signal.SIGTERM)
_SECONDS_TO_INSIST = 1.0  # Launchers forward a signal that the process has already had.


class Interrupted(BaseException):
    """Not a KeyboardInterrupt, which Lightning would swallow or turn into an exit code of its own."""

    def __init__(self, signal_number: int) -> None:
        super().__init__(f"Stopped by {signal.Signals(signal_number).name}.")
        self.signal_number = signal_number


class _Signals:
    def __init__(self) -> None:
        self.stops_at_once = False
        self._first: tuple[int, float] | None = None
        self._process: int | None = None

    @contextlib.contextmanager
    def noted(self) -> Iterator[None]:
        previous = {number: signal.getsignal(number) for number in _SIGNALS}
        self._process = os.getpid()
        self.reclaim()
        try:
            yield
        finally:
            self._first, self._process, self.stops_at_once = None, None, False
            for number, handler in previous.items():
                signal.signal(number, handler)

    def reclaim(self) -> None:
        """From a library that has put in handlers of its own."""
        for number in _SIGNALS if self._process else ():
            signal.signal(number, self._receive)

    @contextlib.contextmanager
    def stopping_at_once(self) -> Iterator[None]:
        self.stops_at_once = True
        try:
            self.raise_if_received()
            yield
        except Exception:
            self.raise_if_received()  # A library may have wrapped the handler's exception in one of its own.
            raise
        finally:
            self.stops_at_once = False

    @contextlib.contextmanager
    def killing(self) -> Iterator[None]:
        """For a wait in a library, during which no handler of Python's would run."""
        previous = {number: signal.signal(number, signal.SIG_DFL) for number in _SIGNALS}
        try:
            yield
        finally:
            for number, handler in previous.items():
                signal.signal(number, handler)

    def adopt(self, number: int) -> None:
        """One that another process of the run has received."""
        self._first = self._first or (number, time.monotonic())

    @property
    def received(self) -> int | None:
        return self._first[0] if self._first else None

    def raise_if_received(self) -> None:
        if self.received:
            raise Interrupted(self.received)

    def _receive(self, number: int, frame: object) -> None:
        if os.getpid() != self._process:  # A forked worker, which has no run to save.
            signal.signal(number, signal.SIG_DFL)
            signal.raise_signal(number)
        is_first, self._first = self._first is None, self._first or (number, time.monotonic())
        insists = number == signal.SIGINT and time.monotonic() - self._first[1] > _SECONDS_TO_INSIST
        if insists or (is_first and self.stops_at_once):
            self.raise_if_received()
        if is_first and os.isatty(2):
            os.write(2, b"\nStopping with a checkpoint. Ctrl-C again stops without one.\n")


signals = _Signals()
