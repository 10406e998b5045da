"""Starting a job's processes on this machine, and staying with them until they have ended.

Torch's launcher runs in a helper process (`agent.py`). In this one, it would take over the signals, and kill a run that
needs more than 30 s to reach its checkpoint. Each process that it starts begins in `worker.py`.
"""

from __future__ import annotations

import contextlib
import json
import os
import pickle
import signal
import subprocess
import sys
import tempfile
import threading
import time
from pathlib import Path
from typing import Any, Callable, Iterator

from . import agent, children, worker
from .lifeline import Failure, ProcessFailed
from .signals import Interrupted, signals

_SECONDS_TO_OBEY = 20


def launch(count: int, task: Callable[[worker.Starter], None]) -> Any:
    """Call `task`, which must pickle, in each of `count` new processes. Returns process 0's answer."""
    with contextlib.ExitStack() as stack:
        folder = Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="ipu-core-launch-")))
        (folder / worker.TASK).write_bytes(pickle.dumps(task))
        insisted = stack.enter_context(_forwarding_signals(stack.enter_context(_pipe(folder / worker.SIGNALS))))
        # A caller, or a sweep, may have given this process fewer threads than the machine has.
        threads = sys.modules["torch"].get_num_threads() if "torch" in sys.modules else None
        with _pipe(folder / worker.ALIVE):
            arguments = repr((str(folder), count, threads, os.getpid()))
            launcher = children.start(agent.serve, f"*{arguments}", start_new_session=True)
            stack.callback(launcher.wait)  # If we stop waiting here, the pipe's closing ends the processes.
            _wait(launcher, insisted)
        if (folder / worker.ANSWER).exists():
            return pickle.loads((folder / worker.ANSWER).read_bytes())
        if signals.received:
            raise Interrupted(signals.received)
        raise ProcessFailed(_failure(folder / agent.FAILURES, count, launcher.returncode))


def how_it_ended(code: int) -> str:
    """Below 0, `code` is a signal's number."""
    if code >= 0:
        return f"exited with code {code} before the run had ended"
    name = next((each.name for each in signal.Signals if each == -code), f"signal {-code}")
    return f"was killed by {name}{', as happens when memory runs out' if -code == signal.SIGKILL else ''}"


def _wait(launcher: subprocess.Popen[Any], insisted: list[float]) -> None:
    """Process 0 cannot act on a second Ctrl-C while it waits for a stage that is stuck."""
    while launcher.poll() is None and not (insisted and time.monotonic() - insisted[0] > _SECONDS_TO_OBEY):
        with contextlib.suppress(subprocess.TimeoutExpired):
            launcher.wait(1)


def _failure(record: Path, count: int, launcher_code: int) -> Failure:
    if not record.exists():
        return Failure(0, f"The launcher of the {count} processes {how_it_ended(launcher_code)}.")
    # The likeliest cause comes first: a process exits when another is killed, and the launcher terminates the rest.
    ranked = [(code == -signal.SIGTERM, code >= 0, rank, code) for rank, code in json.loads(record.read_text())]
    rank, code = min(ranked)[2:] if ranked else (0, 0)
    return Failure(rank, f"Process {rank} of {count} {how_it_ended(code)}.")


@contextlib.contextmanager
def _pipe(path: Path) -> Iterator[int]:
    """It has a name, since the launcher passes on no descriptors. Opened both ways, it keeps what is written early."""
    os.mkfifo(path)
    descriptor = os.open(path, os.O_RDWR | os.O_NONBLOCK)
    try:
        yield descriptor
    finally:
        os.close(descriptor)


@contextlib.contextmanager
def _forwarding_signals(pipe: int) -> Iterator[list[float]]:
    """Gives a list that gains the time of each Ctrl-C that insists."""
    insisted: list[float] = []

    def forward(number: int, frame: object = None) -> None:
        if frame and signals.insists(number):
            insisted.append(time.monotonic())
        signals.adopt(number)
        with contextlib.suppress(BlockingIOError):
            os.write(pipe, bytes([number]))

    with contextlib.ExitStack() as undo:
        if threading.current_thread() is threading.main_thread():
            for number in worker.STOPS:
                undo.callback(signal.signal, number, signal.signal(number, forward))
            if signals.received:
                forward(signals.received)
        yield insisted
