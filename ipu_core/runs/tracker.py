"""Copying a run's config, metrics and summary to Weights & Biases, at no risk to the run.

The client lives in another process (`wandb_relay`), in a session of its own. So it has no terminal to prompt on, hears
no Ctrl-C, cannot touch our streams or signal handlers, and can be killed when it hangs.
"""

from __future__ import annotations

import contextlib
import hashlib
import importlib.util
import json
import logging
import os
import secrets
import subprocess
import time
from pathlib import Path
from typing import Any, Iterable, Iterator, Mapping, Sequence

from ipu_core.config import InputError
from ipu_core.config.logger_keys import Logger
from ipu_core.processes import children

from . import wandb_relay
from .outcome import SIGNALLED

_START_SECONDS = 30.0  # For the server's first answer.
_FINISH_SECONDS = 60.0
_INTERRUPTED_FINISH_SECONDS = 15.0  # Whoever sent the signal will not wait long.

_log = logging.getLogger(__name__)


def check_installed(logger: Logger) -> None:
    found = logger.mode and importlib.util.find_spec("wandb")
    # A folder of W&B's logs, which is called wandb too, is found as a package with no origin.
    if logger.mode and not (found and found.origin):
        raise InputError("logger=wandb needs the wandb package: pip install 'ipu-core[wandb]'. Or use logger=local.")


class Tracker:
    """No method raises or waits without bound. After a failure, which is warned of once, they do nothing.

    For a resumed run, `earlier` is what `record` was, and `history` the lines of metrics that the run keeps.
    """

    def __init__(
        self,
        logger: Logger,
        resolved: Mapping[str, Any],
        folder: Path,
        earlier: Mapping[str, Any] | None,
        history: Sequence[Mapping[str, Any]],
    ) -> None:
        self.record: dict[str, Any] = {"mode": _mode(logger), "url": None, "failure": None}
        self._relay: Any = None
        self._unsent, self._heard = bytearray(), b""
        self._done = False
        with self._guarded():
            self.record.update(_identity(self.record["mode"], resolved, earlier))
            start = _start_message(logger, resolved, folder.absolute(), self.record)
            self._relay = _start_relay()
            self._send(start)
            if self.record["mode"] != logger.mode:
                _log.info(f"W&B stays offline, since WANDB_MODE={os.environ['WANDB_MODE']}.")
        self.log(history)

    def log(self, lines: Iterable[Mapping[str, Any]]) -> None:
        if self._relay:
            with self._guarded():
                self._send({"lines": list(lines)})

    def finish(self, summary: Mapping[str, Any], exit_code: int) -> None:
        if not self._relay:
            return
        seconds = _INTERRUPTED_FINISH_SECONDS if exit_code > SIGNALLED else _FINISH_SECONDS
        deadline = time.monotonic() + seconds
        try:
            with self._guarded():
                self._send({"summary": {k: v for k, v in summary.items() if k != "wandb"}, "exit_code": exit_code})
                while not self._done:
                    if time.monotonic() > deadline:
                        raise TimeoutError(f"it had not finished {seconds:g} s after the run")
                    time.sleep(0.01)
                    self._exchange()
        finally:
            self._stop()

    @contextlib.contextmanager
    def _guarded(self) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            self._stop()
            self.record["failure"] = (str(error) or type(error).__name__).rstrip(".")
            _log.warning(f"Warning: gave up on W&B: {self.record['failure']}. The run's own files have everything.")

    def _send(self, message: Mapping[str, Any]) -> None:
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
            if "failure" in reply:
                raise RuntimeError(reply["failure"])
            if "folder" in reply:
                self.record["url"] = reply["url"]
                _log.info(f"W&B: {reply['url'] or 'offline, in ' + reply['folder']}")
            self._done = "done" in reply
        if ended and not self._done:
            raise RuntimeError(f"its process ended with code {self._relay.returncode}")

    def _stop(self) -> None:
        relay, self._relay = self._relay, None
        if relay:
            relay.kill()  # W&B's service ends when its parent does.
            with contextlib.suppress(subprocess.TimeoutExpired):
                relay.wait(5)
            relay.stdin.close()
            relay.stdout.close()


def _mode(logger: Logger) -> str | None:
    """Who has told W&B to upload nothing from this shell means it for us too."""
    return "offline" if os.environ.get("WANDB_MODE") in ("offline", "dryrun", "disabled") else logger.mode


def _identity(mode: str, resolved: Mapping[str, Any], earlier: Mapping[str, Any] | None) -> dict[str, Any]:
    """A W&B run is continued only if it can be, and if any steps that it has beyond the checkpoint will be repeated."""
    settings = hashlib.sha256(json.dumps(dict(resolved), sort_keys=True, default=str).encode()).hexdigest()[:16]
    earlier = earlier if isinstance(earlier, Mapping) and "id" in earlier else {}
    ids = list(earlier.get("earlier_ids", []))
    if mode == earlier.get("mode") == "online" and settings == earlier.get("config_hash"):
        return {"id": earlier["id"], "earlier_ids": ids, "config_hash": settings}
    return {
        "id": secrets.token_hex(6),
        "earlier_ids": [*ids, earlier["id"]] if earlier else [],
        "config_hash": settings,
    }


def _start_message(
    logger: Logger, resolved: Mapping[str, Any], folder: Path, record: Mapping[str, Any]
) -> dict[str, Any]:
    earlier_ids = record["earlier_ids"]
    arguments = {
        "mode": record["mode"],
        "id": record["id"],
        "resume": "allow" if record["mode"] == "online" else None,
        "project": logger.project,
        "entity": logger.entity,
        "name": logger.name or (f"{folder.parent.name}/{folder.name}" if folder.name.isdigit() else folder.name),
        "tags": logger.tags or None,
        "group": os.environ.get("WANDB_RUN_GROUP") or [*earlier_ids, record["id"]][0],
        "dir": str(folder),
        "config": {**resolved, **({"resumed_from": earlier_ids} if earlier_ids else {})},
    }
    return {"init": arguments, "seconds": _START_SECONDS}


def _start_relay() -> subprocess.Popen[bytes]:
    # These would join the client to another process's service or run.
    shared = ("WANDB_SERVICE", "WANDB_RUN_ID", "WANDB_RESUME", "WANDB_MODE")
    inherited = {name: value for name, value in os.environ.items() if name not in shared}
    relay: Any = children.start(
        wandb_relay.main,
        env={"WANDB_ERROR_REPORTING": "false", **inherited},
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        stderr=subprocess.DEVNULL,
        bufsize=0,
        start_new_session=True,
    )
    for pipe in (relay.stdin, relay.stdout):
        os.set_blocking(pipe.fileno(), False)
    return relay
