"""How runs and jobs ended. It is read from their folders, and so is the same under every launcher."""

from __future__ import annotations

import contextlib
import dataclasses
import math
import os
import time
from pathlib import Path
from typing import IO, Any, Iterable, Iterator, Sequence

from ipu_core.config import InputError
from ipu_core.runs import outcome
from ipu_core.runs.folder import CONFIG, LOG, METRICS, SUMMARY, RunFolder
from ipu_core.runs.saved import open_run
from ipu_core.runs.storage import StorageError

from .manifest import MANIFEST, Job, read_manifest

# Beside the statuses that a summary has.
NOT_STARTED = "not started"
SKIPPED = "skipped"
UNREADABLE = "unreadable"


@dataclasses.dataclass(frozen=True)
class Result:
    path: Path
    values: dict[str, Any]
    summary: dict[str, Any]
    overrides: Sequence[str] = ()

    @property
    def status(self) -> str:
        return str(self.summary.get("status", "running"))

    @property
    def error(self) -> str:
        return str(self.summary.get("error") or "")

    @property
    def exit_code(self) -> int:
        code = self.summary.get("exit_code")
        if self.status != "finished" and code not in (outcome.BAD_INPUT, outcome.REQUIREMENT_MISSED):
            return outcome.FAILED
        return code or outcome.FINISHED

    def score(self, name: str) -> float | None:
        """Only a run that finished has scores to compare."""
        value: Any = self.summary.get(name)
        return value if self.status == "finished" and type(value) in (int, float) and math.isfinite(value) else None


def result_of(job: Job) -> Result:
    if job.problems:
        summary = {"status": SKIPPED, "error": " ".join(job.problems), "exit_code": outcome.BAD_INPUT}
    elif not os.path.exists(job.path / CONFIG):
        summary = {"status": NOT_STARTED}
    else:
        try:
            run = open_run(job.path)
            return Result(job.path, run.values, run.summary, job.overrides)
        except InputError as error:
            summary = {"status": UNREADABLE, "error": str(error)}
    return Result(job.path, job.values, summary, job.overrides)


def find_jobs(path: Path) -> Iterator[Job]:
    """The runs in and under a folder, and the jobs that its sweeps have still to start."""
    if os.path.exists(path / MANIFEST):
        yield from read_manifest(path).jobs
    elif os.path.exists(path / CONFIG) and any(os.path.exists(path / name) for name in (SUMMARY, METRICS)):
        yield Job(0, path, [], {})
    elif os.path.isdir(path) and os.access(path, os.R_OK):
        inner = [each for each in path.iterdir() if not each.name.startswith(".") and not each.is_symlink()]
        for each in sorted(inner, key=lambda each: each.name.zfill(9) if each.name.isdigit() else each.name):
            yield from find_jobs(each)


def worst_code(codes: Iterable[int]) -> int:
    """A failure outweighs bad settings, and those a missed requirement."""
    known = (outcome.FINISHED, outcome.BAD_INPUT, outcome.REQUIREMENT_MISSED)
    return min((code if code in known else outcome.FAILED for code in codes if code), default=outcome.FINISHED)


def record_failure(job: Job, error: str, code: int, details: str = "") -> None:
    """For a job whose run could not say so itself. Its folder becomes one that `resume` can start from."""
    with contextlib.suppress(InputError, StorageError, OSError):  # The sweep still shows it, and exits non-zero.
        is_new = not (job.path / CONFIG).exists()
        with contextlib.closing(RunFolder(job.path, job.values if is_new else None)) as folder:
            with appending(job.path / LOG) as log:
                log.write(f"{time.strftime('%Y-%m-%d %H:%M:%S')} {details}The job failed. {error}\n")
            summary = {"steps": 0, "overridden": sorted(job.overridden)} if is_new else open_run(job.path).summary
            if summary.get("status") != "finished":
                folder.write_summary({**summary, "status": "failed", "error": error, "exit_code": code})


def appending(path: Path) -> IO[str]:
    """Never through a link, since the folder may be someone else's."""
    path.parent.mkdir(parents=True, exist_ok=True)
    descriptor = os.open(path, os.O_WRONLY | os.O_APPEND | os.O_CREAT | os.O_NOFOLLOW, 0o666)
    return open(descriptor, "a", encoding="utf-8", errors="backslashreplace")
