"""Running functions in worker processes, ahead of the need for their results.

A worker keeps no state, so one pass over the data can reuse the workers of another. It exits when its connection
closes, which also happens if the parent is killed.
"""

from __future__ import annotations

import atexit
import collections
import itertools
import os
import pickle
import queue
import subprocess
import threading
import traceback
from multiprocessing.connection import Connection
from typing import Any, Callable, Generator, Iterable

from ipu_core.config import InputError
from ipu_core.processes import children, on_this_host
from ipu_core.processes.launch import cores_each

_MOST_AUTOMATIC = 16


def worker_count(setting: int | str, spare_cores: int = 1) -> int:
    if isinstance(setting, int):
        return setting
    return max(1, min(cores_each(on_this_host()) - spare_cores, _MOST_AUTOMATIC))


def results(
    function: Callable[..., Any], jobs: Iterable[tuple[Any, ...]], workers: int, ahead: int = 0
) -> Generator[Any, None, None]:
    """`function(*job)` for each job, in order. Up to `ahead` jobs, or four for each worker, are under way."""
    if workers == 0:
        yield from itertools.starmap(function, jobs)
        return
    team: list[_Worker] = []
    due: collections.deque[_Worker] = collections.deque()
    try:
        for number, job in enumerate(jobs):
            if number < workers:
                team.append(_idle_or_new())
            due.append(team[number % workers])
            due[-1].send((function, job))
            if len(due) > max(ahead, 4 * workers):
                yield due.popleft().receive()
        while due:
            yield due.popleft().receive()
    finally:
        for worker in team:
            if worker.unanswered:
                worker.stop()
            else:
                _idle.append(worker)


class _Worker:
    def __init__(self) -> None:
        self.unanswered = 0
        self.process, self.connection = children.start_connected(
            serve,
            stdin=subprocess.DEVNULL,
            stdout=subprocess.DEVNULL,
            start_new_session=True,  # So that a Ctrl-C cannot reach it before it has blocked the signal.
            env={**os.environ, "OMP_NUM_THREADS": "1", "OPENBLAS_NUM_THREADS": "1"},
        )
        _living.add(self)

    def send(self, message: Any) -> None:
        self.unanswered += 1
        try:
            self.connection.send(message)
        except ConnectionError:
            raise self._death() from None

    def receive(self) -> Any:
        try:
            result = self.connection.recv()
        except (EOFError, OSError):
            raise self._death() from None
        self.unanswered -= 1
        if isinstance(result, Exception):
            raise result
        return result

    def stop(self) -> None:
        self.connection.close()
        self.process.kill()
        self.process.wait()
        _living.discard(self)

    def _death(self) -> RuntimeError:
        self.stop()
        return RuntimeError(
            f"A data loading process died with exit code {self.process.returncode}. "
            "If memory ran out, use fewer data.workers."
        )


_living: set[_Worker] = set()
_idle: list[_Worker] = []


def _idle_or_new() -> _Worker:
    while _idle:
        worker = _idle.pop()
        if worker.process.poll() is None:
            return worker
        worker.stop()
    return _Worker()


@atexit.register
def stop_workers() -> None:
    _idle.clear()
    for worker in list(_living):
        worker.stop()


def _disown() -> None:
    """A forked child must neither use its parent's workers nor keep them alive."""
    for worker in _living:
        worker.connection.close()
        worker.process.returncode = 0
    _living.clear()
    _idle.clear()


os.register_at_fork(after_in_child=_disown)


def serve(connection: Connection) -> None:
    """The worker's main loop. Threads send and receive, so that neither side waits for the other to read."""
    jobs: queue.SimpleQueue[bytes] = queue.SimpleQueue()
    answers: queue.SimpleQueue[bytes] = queue.SimpleQueue()

    def carry(take: Callable[[], bytes], give: Callable[[bytes], None]) -> None:
        try:
            while True:
                give(take())
        finally:
            os._exit(0)

    for ends in ((connection.recv_bytes, jobs.put), (answers.get, connection.send_bytes)):
        threading.Thread(target=carry, args=ends, daemon=True).start()
    while True:
        try:
            function, job = pickle.loads(jobs.get())
            answer = function(*job)
        except InputError as error:
            answer = error
        except Exception:
            answer = RuntimeError(f"A data loading process failed:\n{traceback.format_exc()}")
        answers.put(pickle.dumps(answer))
