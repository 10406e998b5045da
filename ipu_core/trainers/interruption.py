"""Stopping a run on SIGINT or SIGTERM."""

from __future__ import annotations

import contextlib
import signal
from typing import Iterator

_received: list[int] = []


class Interrupted(BaseException):
    """Not a KeyboardInterrupt, which Lightning would swallow or turn into an exit code of its own."""

    def __init__(self, signal_number: int) -> None:
        super().__init__(f"Stopped by {signal.Signals(signal_number).name}.")
        self.signal_number = signal_number


@contextlib.contextmanager
def raising_on_signals() -> Iterator[None]:
    def interrupt(signal_number: int, frame: object) -> None:
        _received.append(signal_number)
        raise_if_signalled()

    previous = {number: signal.signal(number, interrupt) for number in (signal.SIGINT, signal.SIGTERM)}
    try:
        yield
    finally:
        _received.clear()
        for number, handler in previous.items():
            signal.signal(number, handler)


def raise_if_signalled() -> None:
    """Call this between steps too: Python drops the handler's exception inside a finaliser or a fork hook."""
    if _received:
        raise Interrupted(_received[0])
