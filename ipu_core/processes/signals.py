"""Stopping a run on SIGINT or SIGTERM: at once while there is nothing to lose, and otherwise between calls."""

from __future__ import annotations

import contextlib
import os
import signal
import threading
import time
from types import FrameType
from typing import Any, ContextManager, Iterator

_SIGNALS = (signal.SIGINT, signal.SIGTERM)
_SECONDS_TO_INSIST = 1.0  # Launchers forward a signal that the process has already had.
_SECONDS_TO_RETRY = 0.01
_CALLED_BACK = ("torch._compile", "torch._library.simple_registry", "torch.utils._stats", "torch.utils.weak", "weakref")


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
        """Note signals, for the run to act on. Only the main thread gets any, so in another this does nothing."""
        if threading.current_thread() is not threading.main_thread():
            yield
            return
        self._process = os.getpid()
        try:
            with _handling(self._receive):
                yield
        finally:
            self._first, self._process, self.stops_at_once = None, None, False

    def reclaim(self) -> None:
        """Install our handlers again, after a library has installed its own."""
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

    def killing(self) -> ContextManager[None]:
        """Let signals kill the process, during a wait in a library in which no Python handler would run."""
        return _handling(signal.SIG_DFL)

    def adopt(self, number: int) -> None:
        """Note a signal, which another process of the run may have received."""
        self._first = self._first or (number, time.monotonic())

    @property
    def received(self) -> int | None:
        return self._first[0] if self._first else None

    def insists(self, number: int) -> bool:
        """Whether this signal, which has just come, is a second Ctrl-C."""
        waited = time.monotonic() - self._first[1] if self._first else 0
        return number == signal.SIGINT and waited > _SECONDS_TO_INSIST

    def raise_if_received(self) -> None:
        if self.received:
            raise Interrupted(self.received)

    def _receive(self, number: int, frame: FrameType | None) -> None:
        if os.getpid() != self._process:  # A forked worker, which has no run to save.
            signal.signal(number, signal.SIG_DFL)
            signal.raise_signal(number)
        is_first = self._first is None
        stops = self.insists(number) or (is_first and self.stops_at_once)
        if stops and _cannot_raise_in(frame):
            threading.Timer(_SECONDS_TO_RETRY, signal.pthread_kill, (threading.get_ident(), number)).start()
            return
        self.adopt(number)
        if stops:
            self.raise_if_received()
        if is_first and os.isatty(2):
            os.write(2, b"\nStopping with a checkpoint. Ctrl-C again stops without one.\n")


def _cannot_raise_in(frame: FrameType | None) -> bool:
    """An exception may abort the process in torch's dispatch, and is lost in a weak reference's callback."""
    while frame:
        if frame.f_code.co_name == "__torch_dispatch__" or frame.f_globals.get("__name__") in _CALLED_BACK:
            return True
        frame = frame.f_back
    return False


@contextlib.contextmanager
def _handling(handler: Any) -> Iterator[None]:
    previous = {number: signal.signal(number, handler) for number in _SIGNALS}
    try:
        yield
    finally:
        for number, before in previous.items():
            signal.signal(number, before)


signals = _Signals()
