"""The process in which the W&B client runs."""

from __future__ import annotations

import contextlib
import re
import shutil
from pathlib import Path

from .relay import Line, Link, serve

_START_SECONDS = 30.0  # For the server's first answer.
_LOSS = re.compile(r'(?:filestream: fatal error|writer: failed to save record): ([^"]*)')


def main() -> None:
    serve(_relay)


def _relay(link: Link) -> None:
    import wandb

    settings = wandb.Settings(
        init_timeout=_START_SECONDS,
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
    run = wandb.init(**link.start["init"], settings=settings)
    url = None if run.offline else run.url
    link.reply(record={"url": url}, where=url or f"offline, in {Path(run.dir).parent}")
    first_new_step = run.step  # A continued run may have seen steps beyond the checkpoint.

    def log(lines: list[Line]) -> None:
        for line in lines:
            if line.step >= first_new_step:
                run.log(line.values, step=line.step, commit=True)

    for lines in link.batches():
        log(lines)
    # W&B cannot add to a step, so one that a resume will score is left for that to send.
    if run.offline or link.summary["status"] == "diverged":
        log(link.unscored)
    run.summary.update(link.summary)
    service_log = Path(run.settings.log_internal)
    run.finish(exit_code=link.summary["exit_code"])
    wandb.teardown()
    _raise_if_data_was_lost(service_log)


def _raise_if_data_was_lost(service_log: Path) -> None:
    """The client finishes without an error when the server has refused the data, or the disk has no room for it."""
    if not shutil.disk_usage(service_log.parent).free:
        raise OSError("the disk is full")
    with contextlib.suppress(FileNotFoundError), service_log.open(encoding="utf-8", errors="replace") as lines:
        for loss in filter(None, map(_LOSS.search, lines)):
            raise RuntimeError(loss[1])
