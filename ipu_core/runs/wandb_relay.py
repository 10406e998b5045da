"""The process in which the W&B client runs. It reads the tracker's messages and answers, a line of JSON each."""

from __future__ import annotations

import contextlib
import json
import os
import queue
import re
import select
import shutil
import signal
import threading
import time
from pathlib import Path
from typing import Any, Callable

_ORPHAN_SECONDS = 5.0  # How long it may outlive a run that was killed.
_LOSS = re.compile(r'(?:filestream: fatal error|writer: failed to save record): ([^"]*)')
_KILLED = {"summary": {"status": "killed"}, "exit_code": 128 + signal.SIGKILL}


def main() -> None:
    # W&B's service inherits this. It must outlive a scheduler's signal, to record how the run ended.
    for number in (signal.SIGINT, signal.SIGTERM):
        signal.signal(number, signal.SIG_IGN)
    replies = os.dup(1)
    os.dup2(2, 1)  # What the client prints is no reply.

    def reply(**values: Any) -> None:
        os.write(replies, json.dumps(values).encode() + b"\n")

    messages: queue.SimpleQueue[dict[str, Any]] = queue.SimpleQueue()
    threading.Thread(target=_listen, args=(messages.put, os.getppid()), daemon=True).start()
    try:
        _relay(messages.get, reply)
        reply(done=True)
    except Exception as error:
        reply(failure=" ".join(str(error).split())[:500] or type(error).__name__)
    finally:
        os._exit(0)  # The client's exit hook can wait for ever.


def _listen(deliver: Callable[[dict[str, Any]], None], parent: int) -> None:
    """The pipe alone cannot tell that the run is dead, since a forked worker may hold it open."""
    pending = b""
    while True:
        if select.select([0], [], [], 0.5)[0]:
            chunk = os.read(0, 1 << 20)
            if not chunk:
                break
            *lines, pending = (pending + chunk).split(b"\n")
            for line in lines:
                deliver(json.loads(line))
        elif os.getppid() != parent:
            break
    deliver(_KILLED)
    time.sleep(_ORPHAN_SECONDS)
    os._exit(1)


def _relay(receive: Callable[[], dict[str, Any]], reply: Callable[..., None]) -> None:
    import wandb

    start = receive()
    settings = wandb.Settings(
        init_timeout=start["seconds"],
        console="off",
        silent=True,
        symlink=False,  # A run folder can be moved.
        # These would describe this process, not the training.
        x_disable_stats=True,
        x_disable_meta=True,
        x_disable_machine_info=True,
        x_save_requirements=False,
        save_code=False,
    )
    run = wandb.init(**start["init"], settings=settings)
    with contextlib.suppress(BrokenPipeError):  # If the run was killed, what it had sent is still worth keeping.
        reply(url=None if run.offline else run.url, folder=str(Path(run.dir).parent))
    ending = _log_lines(run, receive)
    run.summary.update(ending["summary"])
    service_log = Path(run.settings.log_internal)
    run.finish(exit_code=ending["exit_code"])
    wandb.teardown()
    _raise_if_data_was_lost(service_log)


def _log_lines(run: Any, receive: Callable[[], dict[str, Any]]) -> dict[str, Any]:
    """Returns the last message. W&B cannot add to a step, so the newest waits until it is known to be complete."""
    first_new_step = run.step  # A continued run may have seen steps beyond the checkpoint.
    waiting: list[dict[str, Any]] = []

    def log_all_but(kept: int) -> None:
        for line in waiting[: len(waiting) - kept]:
            run.log(line, step=line["step"], commit=True)
        del waiting[: len(waiting) - kept]

    while "lines" in (message := receive()):
        waiting += [line for line in message["lines"] if line["step"] >= first_new_step]
        log_all_but(1 if waiting and "val_loss" not in waiting[-1] else 0)
    # A run that stopped in an evaluation sends that step again, with its scores, when it is resumed.
    is_unscored = str(message["summary"].get("last_checkpoint")).endswith("_unscored")
    log_all_but(len(waiting) if is_unscored and not run.offline else 0)
    return message


def _raise_if_data_was_lost(service_log: Path) -> None:
    """The client finishes without an error when the server has refused the data, or the disk has no room for it."""
    if not shutil.disk_usage(service_log.parent).free:
        raise OSError("the disk is full")
    with contextlib.suppress(FileNotFoundError), service_log.open(encoding="utf-8", errors="replace") as lines:
        for loss in filter(None, map(_LOSS.search, lines)):
            raise RuntimeError(loss[1])
