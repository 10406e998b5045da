"""The start of each process of `local.launch`, and its ties to the process that asked for it."""

from __future__ import annotations

import faulthandler
import os
import pickle
import signal
import sys
import threading
from pathlib import Path
from typing import Any

from . import meeting
from .launch import ALONE

# In the launch's own folder.
TASK = "task.pickle"
ANSWER = "answer.pickle"
SIGNALS = "signals"  # A pipe, with a byte for each signal that the starter has had.
ALIVE = "alive"  # A pipe that nothing is written to. It closes when the starter ends, however that ends.

STOPS = (signal.SIGINT, signal.SIGTERM)
_PROGRAM = f"import sys; folder, *sys.path[:] = sys.argv[1:]; from {__name__} import main; main(folder)"
# These describe some other launch, or would lead this one off the machine.
_OUTER_VARIABLES = (ALONE, "MASTER_ADDR", "MASTER_PORT", "POPDIST_NUM_TOTAL_REPLICAS", "POPDIST_NUM_LOCAL_REPLICAS")


class Starter:
    """The process that called `local.launch`. Only process 0 hears from it and answers, since it speaks for all."""

    def __init__(self, folder: Path, rank: int) -> None:
        self._folder = folder
        self._is_first = rank == 0

    def take_signals(self) -> None:
        """From now on its signals are raised here, those that it has had so far too."""
        if self._is_first:
            threading.Thread(target=_raise_each, args=(_reading(self._folder / SIGNALS),), daemon=True).start()

    def answer(self, value: Any) -> None:
        if self._is_first:
            partial = self._folder / f"{ANSWER}.partial"
            partial.write_bytes(pickle.dumps(value))
            partial.replace(self._folder / ANSWER)


def arguments(folder: Path) -> list[str]:
    """Python's, to run `main` with this process's `sys.path`."""
    return ["-u", "-c", _PROGRAM, str(folder), *sys.path]


def main(scratch: str) -> None:
    folder = Path(scratch)
    del sys.argv[1:]
    faulthandler.enable()
    try:
        threading.Thread(target=_end_with, args=(_reading(folder / ALIVE),), daemon=True).start()
        task = (folder / TASK).read_bytes()
    except FileNotFoundError:  # The starter has given up already.
        sys.exit(1)
    for number in STOPS:
        signal.signal(number, signal.SIG_DFL)
    signal.pthread_sigmask(signal.SIG_UNBLOCK, [*STOPS, signal.SIGHUP])  # The launcher's process has them blocked.
    for name in _OUTER_VARIABLES:
        os.environ.pop(name, None)
    loopback = meeting.interface_with(meeting.LOOPBACK)
    if loopback:
        os.environ.update(GLOO_SOCKET_IFNAME=loopback, NCCL_SOCKET_IFNAME=loopback)
    pickle.loads(task)(Starter(folder, int(os.environ["RANK"])))


def _reading(pipe: Path) -> int:
    descriptor = os.open(pipe, os.O_RDONLY | os.O_NONBLOCK)  # Else it would wait for a starter that has died.
    os.set_blocking(descriptor, True)
    return descriptor


def _raise_each(pipe: int) -> None:
    while received := os.read(pipe, 1):
        signal.pthread_kill(threading.main_thread().ident or 0, received[0])


def _end_with(pipe: int) -> None:
    """At once and with no checkpoint, as a run of one process ends when that is killed."""
    os.read(pipe, 1)
    os._exit(1)
