"""A fresh process for each task, forked from a server that has done the imports and nothing else.

multiprocessing's own server would run the caller's script again, and leave its children running when the caller dies.
"""

from __future__ import annotations

import contextlib
import gc
import importlib
import multiprocessing
import os
import pickle
import signal
import subprocess
import sys
import threading
import time
from multiprocessing.connection import Connection, wait
from typing import Any, Callable, Iterable

from ipu_core.processes import children
from ipu_core.processes.signals import Interrupted, signals

_STOPS = (signal.SIGINT, signal.SIGTERM)
_POLL_SECONDS = 0.1


class Processes:
    def __init__(self) -> None:
        self._server: subprocess.Popen[bytes] | None = None
        self._preloads: list[Callable[[], Any] | str] = []
        self._running: set[int] = set()

    def preload(self, modules: Iterable[Callable[[], Any] | str]) -> None:
        """Each is a module's name, or a function that imports one. It returns when they are loaded."""
        self._preloads += [each for each in modules if each not in self._preloads]
        if self._server is None:
            # The usual way to look for a GPU starts CUDA, which no fork could then use.
            environment = {"PYTORCH_NVML_BASED_CUDA_CHECK": "1", **os.environ}
            self._server, self._connection = children.start_connected(serve, env=environment)
        with contextlib.suppress(OSError, EOFError), signals.stopping_at_once():  # `ended` reports a dead server.
            self._connection.send(("preload", self._preloads))
            self._connection.recv()

    def start(self, ticket: int, task: Callable[[], int]) -> None:
        if self._server is None:
            self.preload(())
        self._running.add(ticket)
        self._send("start", ticket, pickle.dumps(task))

    def signal(self, number: int) -> None:
        self._send("signal", number)

    def ended(self) -> dict[int, int]:
        """After a short wait, the exit code of any task that has ended. Below 0 it is a signal's number."""
        try:
            ended = self._connection.recv() if self._connection.poll(_POLL_SECONDS) else {}
        except (OSError, EOFError):
            ended = dict.fromkeys(self._running, self.close() or -signal.SIGKILL)
        self._running -= set(ended)
        return ended

    def close(self) -> int:
        """Tasks that still run are stopped, and waited for."""
        server, self._server = self._server, None
        if server is None:
            return 0
        self._connection.close()
        if not self._running:
            server.kill()
        return server.wait()

    def _send(self, *message: Any) -> None:
        with contextlib.suppress(OSError):
            self._connection.send(message)


def serve(connection: Connection) -> None:
    tasks: dict[int, Any] = {}
    with contextlib.suppress(OSError, EOFError):  # The sweep has ended, or died.
        while True:
            if connection in wait([connection, *(task.sentinel for task in tasks.values())], _POLL_SECONDS):
                _obey(connection, tasks, *connection.recv())
            for ticket in [ticket for ticket, task in tasks.items() if task.exitcode is not None]:
                connection.send({ticket: tasks.pop(ticket).exitcode})
    for task in tasks.values():
        task.terminate()
    for task in tasks.values():
        task.join()
    os._exit(0)  # Unloading torch takes a second.


def _obey(connection: Connection, tasks: dict[int, Any], order: str, *arguments: Any) -> None:
    if order == "preload":
        for each in arguments[0]:
            with contextlib.suppress(Exception):  # The job that needs it meets the same error, and reports it.
                importlib.import_module(each) if isinstance(each, str) else each()
        gc.freeze()  # Else each task's collector would walk all of it, and so copy it.
        connection.send(None)
    elif order == "start":
        ticket, task = arguments
        tasks[ticket] = multiprocessing.get_context("fork").Process(target=_run, args=(connection, os.getpid(), task))
        tasks[ticket].start()
    else:
        for task in tasks.values():
            os.kill(task.pid, arguments[0])


def _run(connection: Connection, server: int, task: bytes) -> None:
    connection.close()
    threading.Thread(target=_stop_with, args=(server,), daemon=True).start()
    with signals.noted():
        try:
            signal.pthread_sigmask(signal.SIG_UNBLOCK, _STOPS)
            code = pickle.loads(task)()
        except Interrupted as stop:
            code = 128 + stop.signal_number
        signal.pthread_sigmask(signal.SIG_BLOCK, _STOPS)
    sys.exit(code)


def _stop_with(server: int) -> None:
    while os.getppid() == server:
        time.sleep(1)
    os.kill(os.getpid(), signal.SIGTERM)
