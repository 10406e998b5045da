"""A tracker's process: it reads the run's messages and answers, a line of JSON each."""

from __future__ import annotations

import contextlib
import fcntl
import json
import math
import os
import queue
import re
import select
import signal
import threading
import time
from typing import Any, Callable, Iterator, Mapping, NamedTuple

_ORPHAN_SECONDS = 5.0  # How long it may outlive a run that was killed.
_BATCH_LINES = 100
_BATCH_SECONDS = 1.0  # A write for each step would take a core from the training.
_KILLED = {"status": "killed", "exit_code": 128 + signal.SIGKILL}


class Line(NamedTuple):
    values: dict[str, Any]  # As in metrics.jsonl.
    time: float

    @property
    def step(self) -> int:
        return self.values["step"]

    def numbers(self) -> dict[str, float]:
        """metrics.jsonl has null for a number that is not finite."""
        values = {name: math.nan if value is None else value for name, value in self.values.items() if name != "step"}
        return {name: float(value) for name, value in values.items() if isinstance(value, (int, float))}


class Link:
    """The run, as its tracker sees it. `summary` is empty until it has ended."""

    def __init__(self) -> None:
        self.summary: dict[str, Any] = {}
        self.unscored: list[Line] = []  # The last line, if the run ended before that step's evaluation.
        self._replies = os.dup(1)
        os.dup2(2, 1)  # What a client prints is no reply.
        self._queue: queue.SimpleQueue[Any] = queue.SimpleQueue()
        self._ended = threading.Event()
        threading.Thread(target=self._listen, args=(os.getppid(),), daemon=True).start()
        self.start: dict[str, Any] = self._queue.get()

    def reply(self, **values: Any) -> None:
        text = re.sub(r'(?<=://)[^/\s"]*@', "", json.dumps(values))  # An address may hold a password.
        with contextlib.suppress(BrokenPipeError):  # If the run was killed, what it had sent is still worth keeping.
            os.write(self._replies, text.encode() + b"\n")

    def batches(self) -> Iterator[list[Line]]:
        """The complete lines, until the run has ended."""
        while not (self._ended.is_set() and self._queue.empty()):
            if self._queue.qsize() < _BATCH_LINES:
                self._ended.wait(_BATCH_SECONDS)
            if count := min(self._queue.qsize(), _BATCH_LINES):
                yield [self._queue.get() for _ in range(count)]
                self.reply(progress=True)

    def test_scores(self) -> list[Line]:
        scores = {name: value for name, value in self.summary.items() if name.startswith("test_")}
        return [Line({"step": self.summary["steps"], **scores}, time.time())] if scores else []

    def _listen(self, parent: int) -> None:
        """The pipe alone cannot tell that the run is dead, since a forked worker may hold it open."""
        pending = b""
        while True:
            if select.select([0], [], [], 0.5)[0]:
                chunk = os.read(0, 1 << 20)
                if not chunk:
                    break
                *messages, pending = (pending + chunk).split(b"\n")
                for message in messages:
                    self._take(json.loads(message))
            elif os.getppid() != parent:
                break
        self.summary = self.summary or _KILLED
        self._ended.set()
        time.sleep(_ORPHAN_SECONDS)
        os._exit(1)

    def _take(self, message: dict[str, Any]) -> None:
        if "start" in message:
            self._queue.put(message["start"])
        elif "summary" in message:
            self.unscored = [Line(values, time.time()) for values in message["unscored"]]
            self.summary = message["summary"]
            self._ended.set()
        else:
            # A line holds no time, so we count back from the newest by the steps' durations.
            seconds = [values.get("step_seconds") or 0.0 for values in message["lines"]]
            when = message["time"] - sum(seconds)
            for values, duration in zip(message["lines"], seconds):
                when += duration
                self._queue.put(Line(values, when))


def serve(work: Callable[[Link], None]) -> None:
    # A client's own processes inherit this. They must outlive a scheduler's signal, to record how the run ended.
    for number in (signal.SIGINT, signal.SIGTERM):
        signal.signal(number, signal.SIG_IGN)
    link = Link()
    try:
        # After a kill and a quick resume, the earlier process may still be writing. Not every disk has locks.
        with contextlib.suppress(OSError):
            fcntl.lockf(os.open(link.start["lock"], os.O_WRONLY | os.O_CREAT | os.O_NOFOLLOW, 0o666), fcntl.LOCK_EX)
        work(link)
        link.reply(done=True)
    except Exception as error:
        link.reply(failure=" ".join(str(error).split())[:500] or type(error).__name__)
    finally:
        os._exit(0)  # A client's exit hook can wait for ever.


def flat_config(config: Mapping[str, Any], prefix: str = "") -> dict[str, Any]:
    """By the keys that the command line uses. Lists and null become text."""
    flat = {}
    for name, value in config.items():
        if value and isinstance(value, dict):
            flat.update(flat_config(value, f"{prefix}{name}."))
        else:
            flat[prefix + name] = value if isinstance(value, (str, int, float)) else json.dumps(value)
    return flat
