"""Showing how far a sweep is. Jobs that run one at a time also show their own progress."""

from __future__ import annotations

import contextlib
import json
import logging
import os
import sys
import time
from typing import Sequence

from tqdm import tqdm

from ipu_core.runs import outcome
from ipu_core.runs.folder import LOG, METRICS

from .manifest import Job, Manifest, job_names
from .results import result_of
from .scores import main_scores, scores_among
from .text import printable

OUTPUT = "output.log"
_SECONDS_BETWEEN_LINES = 10.0
_SECONDS_BETWEEN_BARS = 0.5
_TAIL_BYTES = 4096

_log = logging.getLogger(__name__)


class SweepProgress:
    def __init__(self, sweep: Manifest, total: int) -> None:
        self._names = job_names(sweep.jobs)
        self._is_parallel = sweep.settings.jobs > 1
        self._total, self._done = total, 0
        self._shown = time.monotonic()
        wants_bar = self._is_parallel and sys.stdout.isatty()
        self._bar = tqdm(
            total=total, unit="job", file=sys.stdout, leave=False, dynamic_ncols=True, disable=not wants_bar
        )

    def started(self, job: Job) -> None:
        if not self._is_parallel:
            _log.info(f"\n{heading(job)}")
        elif self._bar.disable:
            _log.info(printable(f"{self._names[job.number]} started"))

    def ended(self, job: Job, code: int) -> None:
        result = result_of(job)
        self._done += 1
        self._bar.update()
        scores = {name: result.score(name) for name in result.summary if result.score(name) is not None}
        shown = main_scores(scores, "val") or scores_among(scores, "val")[:2] or main_scores(scores, "train")
        detail = ", ".join(f"{name} {scores[name]:.4f}" for name in reversed(shown))
        status = result.status
        if code == outcome.REQUIREMENT_MISSED:
            status = "missed a requirement"
        elif code and status == "finished":
            status = "could not go on"
        where = f" (see {job.path / LOG})" if code else ""
        line = f"[{self._done}/{self._total}] {self._names[job.number]} {status}: {result.error or detail}{where}"
        _log.log(logging.ERROR if code else logging.INFO, printable(line))

    def show(self, running: Sequence[Job]) -> None:
        pause = _SECONDS_BETWEEN_LINES if self._bar.disable else _SECONDS_BETWEEN_BARS
        if self._is_parallel and running and time.monotonic() > self._shown + pause:
            self._shown = time.monotonic()
            text = "; ".join(f"job {job.number} {_place(job)}" for job in running)
            if self._bar.disable:
                _log.info(f"[{self._done}/{self._total}] {text}")
            else:
                self._bar.set_postfix_str(text)

    def close(self) -> None:
        self._bar.close()


def heading(job: Job) -> str:
    return printable(f"Job {job.number}: {' '.join(job.overrides)}")


def is_not_a_plan(record: logging.LogRecord) -> bool:
    """A filter for the terminal. All that a new run's `train` says at this level is its plan."""
    return (record.name, record.funcName, record.levelno) != ("ipu_core.training.run", "train", logging.INFO)


def _place(job: Job) -> str:
    with contextlib.suppress(OSError, ValueError, LookupError, TypeError), (job.path / METRICS).open("rb") as file:
        file.seek(max(0, os.fstat(file.fileno()).st_size - _TAIL_BYTES))
        line = json.loads(file.read().split(b"\n")[-2])
        return f"step {line['step']:,} loss {line['train_loss']:.3f}"
    return "starting"
