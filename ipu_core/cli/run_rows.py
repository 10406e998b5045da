"""A line about each run under a folder. It reads only a few small files of each, and survives any damage to them."""

from __future__ import annotations

import json
import logging
import os
import re
from pathlib import Path
from typing import Any, Iterator, NamedTuple

from ipu_core.config import InputError
from ipu_core.runs import outcome
from ipu_core.runs.checkpoints import PROGRESS, Checkpoints, check_format
from ipu_core.runs.folder import CONFIG, FORMAT, METRICS, SUMMARY
from ipu_core.runs.scores import usual_monitor
from ipu_core.sweeps.manifest import MANIFEST, Job, read_manifest
from ipu_core.sweeps.results import NOT_STARTED, SKIPPED, UNREADABLE
from ipu_core.sweeps.text import printable

_DAMAGE = (InputError, OSError, ValueError, LookupError, TypeError, AttributeError, OverflowError, RecursionError)

_log = logging.getLogger(__name__)


class Row(NamedTuple):
    path: Path
    status: str
    steps: str = ""
    best: str = ""
    notes: str = ""


def rows_under(folder: Path) -> list[Row]:
    rows: dict[Path, Row] = {}
    jobs: list[tuple[Job, str]] = []
    for path, files in _walk(folder):
        if CONFIG in files and (SUMMARY in files or METRICS in files):
            rows[path] = _row(path)
        if MANIFEST in files:
            jobs += _jobs(path)
    for job, settings in jobs:
        unstarted = Row(job.path, SKIPPED if job.problems else NOT_STARTED, notes=" ".join(job.problems))
        row = rows.get(job.path) or (_row(job.path) if os.path.exists(job.path / CONFIG) else unstarted)
        rows[job.path] = row._replace(notes=": ".join(filter(None, [settings, row.notes])))
    # Job 10 comes after job 9.
    return sorted(rows.values(), key=lambda row: re.sub(r"\d+", lambda digits: digits[0].zfill(9), str(row.path)))


def _walk(folder: Path) -> Iterator[tuple[Path, list[str]]]:
    """Links could lead anywhere, but on a cluster these two often lead to a larger disk."""
    links = [folder / name for name in ("runs", "sweeps") if os.path.islink(folder / name)]
    for top in (folder, *(each for each in links if not _is_within(each, folder))):
        for path, inner, files in os.walk(top, onerror=lambda error: _warn(f"Cannot read {error.filename}.")):
            inner[:] = [] if "pyvenv.cfg" in files else [name for name in inner if not name.startswith(".")]
            yield Path(os.path.normpath(path)), files


def _is_within(link: Path, folder: Path) -> bool:
    return Path(os.path.realpath(folder)) in Path(os.path.realpath(link), "any").parents


def _jobs(sweep: Path) -> list[tuple[Job, str]]:
    """Each with those of its overrides that not all have."""
    try:
        jobs = read_manifest(_regular(sweep / MANIFEST).parent).jobs
    except _DAMAGE:
        _warn(f"{sweep / MANIFEST} is damaged or not ipu-core's, so any jobs that have not started are left out.")
        return []
    shared = set.intersection(*(set(job.overrides) for job in jobs)) if jobs else set()
    return [(job, " ".join(each for each in job.overrides if each not in shared)) for job in jobs]


def _row(path: Path) -> Row:
    is_abandoned = _is_abandoned(path)  # First, or a run that ends just now would pass for killed.
    try:
        summary = _read(path / SUMMARY) if os.path.lexists(path / SUMMARY) else {"format": FORMAT, "status": "running"}
        check_format(summary["format"], FORMAT, "It")
        status, notes = summary["status"], summary.get("error") or ""
        steps = f"{summary['steps']:,}" if "steps" in summary else ""
    except InputError as error:
        return Row(path, UNREADABLE, notes=str(error))
    except OSError as error:
        return Row(path, UNREADABLE, notes=f"Cannot read {SUMMARY}: {error.strerror}.")
    except _DAMAGE:
        return Row(path, UNREADABLE, notes=f"{SUMMARY} is damaged or not ipu-core's.")
    if status == "finished" and summary.get("exit_code") == outcome.REQUIREMENT_MISSED:
        status = "missed require"
    status = "killed" if status == "running" and is_abandoned else str(status)
    try:
        return Row(path, status, steps, _best(path, summary), str(notes))
    except _DAMAGE:
        return Row(path, status, steps, UNREADABLE, str(notes))


def _best(path: Path, summary: dict[str, Any]) -> str:
    """The score of the checkpoint that `--checkpoint best` takes. Without checkpoints, only the last is known."""
    checkpoint = Checkpoints(path).best()
    if checkpoint:
        progress = _read(checkpoint / PROGRESS)
        best = progress.get("monitored", usual_monitor(progress["scores"], progress.get("target_kind")))
        return f"{best['score']} {best['value']:.4f}" if best and best["value"] is not None else ""
    monitor = summary.get("monitor") or usual_monitor(summary, summary.get("target_kind"))
    value = summary.get(monitor["score"]) if monitor else None
    return f"{monitor['score']} {value:.4f} (last)" if monitor and value is not None else ""


def _is_abandoned(path: Path) -> bool:
    """A live run holds this lock. It is only tested, since taking it could refuse a resume."""
    try:
        with _regular(path / ".lock").open("rb") as lock:
            os.lockf(lock.fileno(), os.F_TEST, 0)
    except (OSError, ValueError):
        return False
    return True


def _read(path: Path) -> Any:
    return json.loads(_regular(path).read_bytes())


def _regular(path: Path) -> Path:
    """Opening a pipe would wait for ever."""
    if not path.is_file():
        raise ValueError(f"{path} is not a file.")
    return path


def _warn(message: str) -> None:
    _log.warning(f"Warning: {printable(message)}")
