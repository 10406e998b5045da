"""Copying a run's config, metrics and summary to an experiment tracker, at no risk to the run.

The client lives in another process (`relay`), in a session of its own. So it has no terminal to prompt on, hears no
Ctrl-C, cannot touch our streams or signal handlers, and can be killed when it hangs.
"""

from __future__ import annotations

import contextlib
import json
import logging
import os
import subprocess
import time
from typing import Any, Collection, Iterator, Mapping, Sequence

from ipu_core.processes import children
from ipu_core.processes.signals import signals

from .destinations import DESTINATIONS, Source
from .outcome import SIGNALLED

_FINISH_SECONDS = 60.0  # Without progress.
_INTERRUPTED_FINISH_SECONDS = 15.0  # In all, since whoever sent the signal will not wait long.

_log = logging.getLogger(__name__)


class Tracker:
    """No method raises or waits. After a failure, which is warned of once, they do nothing.

    For a resumed run, `earlier` is what `record` was, and the first lines to log are all those that the run keeps.
    """

    def __init__(self, name: str, source: Source, earlier: Any = None) -> None:
        self.record: dict[str, Any] = {"failure": None}
        self._destination = DESTINATIONS[name]
        self._relay: Any = None
        self._unsent, self._heard = bytearray(), b""
        self._heard_at = 0.0
        with self._guarded():
            opening = self._destination.opening(source, earlier if isinstance(earlier, Mapping) else {})
            self.record.update(opening.record)
            self._relay = children.start(
                self._destination.main,
                env=opening.environment,
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                stderr=subprocess.DEVNULL,
                bufsize=0,
                start_new_session=True,
            )
            for pipe in (self._relay.stdin, self._relay.stdout):
                os.set_blocking(pipe.fileno(), False)
            self._send({"start": {**opening.start, "lock": str(source.folder / f".{name}.lock")}})

    def log(self, lines: Sequence[Mapping[str, Any]]) -> None:
        """Each line must be complete."""
        self._send({"lines": list(lines), "time": time.time()})

    def end(self, summary: Mapping[str, Any], unscored: Sequence[Mapping[str, Any]]) -> None:
        own = {name: value for name, value in summary.items() if name not in DESTINATIONS}
        self._send({"summary": own, "unscored": list(unscored)})

    def is_busy(self, ended_at: float, is_interrupted: bool) -> bool:
        seconds = _INTERRUPTED_FINISH_SECONDS if is_interrupted else _FINISH_SECONDS
        with self._guarded():
            if self._relay:
                self._exchange()
            since = ended_at if is_interrupted else max(ended_at, self._heard_at)
            if self._relay and time.monotonic() > since + seconds:
                raise TimeoutError(f"it had not finished {time.monotonic() - ended_at:.0f} s after the run")
        return bool(self._relay)

    def stop(self) -> None:
        relay, self._relay = self._relay, None
        if relay:
            relay.kill()  # W&B's service ends when its parent does.
            with contextlib.suppress(subprocess.TimeoutExpired):
                relay.wait(5)
            relay.stdin.close()
            relay.stdout.close()

    @contextlib.contextmanager
    def _guarded(self) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            self.stop()
            failure = self.record["failure"] = (str(error) or type(error).__name__).rstrip(".")
            _log.warning(
                f"Warning: gave up on {self._destination.title}: {failure}. The run's own files have everything."
            )

    def _send(self, message: Mapping[str, Any]) -> None:
        if self._relay:
            with self._guarded():
                self._unsent += json.dumps(message, default=str).encode() + b"\n"
                self._exchange()

    def _exchange(self) -> None:
        """Write what the pipe has room for, and read what there is to read."""
        with contextlib.suppress(BlockingIOError, BrokenPipeError):
            while self._unsent:
                del self._unsent[: os.write(self._relay.stdin.fileno(), self._unsent)]
        ended = self._relay.poll() is not None
        with contextlib.suppress(BlockingIOError):
            self._heard += os.read(self._relay.stdout.fileno(), 1 << 16)
        *replies, self._heard = self._heard.split(b"\n")
        for reply in map(json.loads, replies):
            self._heard_at = time.monotonic()
            if "failure" in reply:
                raise RuntimeError(reply["failure"])
            if "record" in reply:
                self.record.update(reply["record"])
                _log.info(f"{self._destination.title}: {reply['where']}")
            if "done" in reply:
                self.stop()
        if ended and self._relay:
            raise RuntimeError(f"its process ended with code {self._relay.returncode}")


def finish(
    trackers: Collection[Tracker], summary: Mapping[str, Any], unscored: Sequence[Mapping[str, Any]] = ()
) -> None:
    """Wait for all at once, so that one which hangs takes no time from the others."""
    ended_at = time.monotonic()
    try:
        for each in trackers:
            each.end(summary, unscored)
        while trackers:
            time.sleep(0.01)
            is_interrupted = summary["exit_code"] > SIGNALLED or bool(signals.received)
            trackers = [each for each in trackers if each.is_busy(ended_at, is_interrupted)]
    finally:
        for each in trackers:
            each.stop()
