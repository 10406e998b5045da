"""What set a run apart from others with the same config. Only its summary tells."""

from __future__ import annotations

import collections
import math
from typing import Any, Sequence

from ipu_core.config.parse import spell
from ipu_core.runs.code import recorded_code
from ipu_core.runs.saved import recorded_fingerprint
from ipu_core.sweeps.results import Result

_TRAINING_KEYS = ("epochs", "mixup_alpha", "optimizer.", "schedule.", "evaluation.", "code")


def earlier_settings(run: Result) -> str:
    """Those that it trained with before a resume changed them, as in `optimizer.lr=0.1 until step 50`."""
    schedule = run.values.get("schedule")
    # Only a schedule that decays over all the epochs makes their number matter to the steps already taken.
    epochs_matter = (
        isinstance(schedule, dict) and schedule.get("decay") != "constant" and not schedule.get("total_steps")
    )
    resumes = run.summary.get("resumes")
    phases: list[str] = []
    kept = math.inf  # A later resume may have gone back further, and trained those steps again.
    for resume in reversed(resumes) if isinstance(resumes, list) else ():
        try:
            kept = min(kept, resume["step"])
            before = [
                f"{key}={spell(old)}"
                for key, (old, _) in resume["changes"].items()
                if key.startswith(_TRAINING_KEYS) and (key != "epochs" or epochs_matter)
            ]
        except (LookupError, TypeError, ValueError, AttributeError):
            return "unknown, since its summary is damaged"
        if before and kept:
            phases.insert(0, f"{' '.join(before)} until step {kept}")
    return ", ".join(phases)


def process_counts(run: Result) -> dict[str, Any]:
    """By their keys. The config cannot tell how many a launcher started."""
    ipu = run.values.get("ipu")
    each = ipu.get("stage_processes", 1) if isinstance(ipu, dict) else 1
    count = run.summary.get("processes") or run.values.get("processes") or each
    return {"ipu.stage_processes": each, "processes": count}


def edited_files(runs: Sequence[Result]) -> list[str]:
    """The user's files of which these runs used more than one version."""
    versions = {
        (name, str(digest)) for run in runs for name, digest in recorded_code(run.summary).get("files", {}).items()
    }
    return sorted(name for name, count in collections.Counter(name for name, _ in versions).items() if count > 1)


def code_versions(runs: Sequence[Result], settings: Sequence[str]) -> list[Any]:
    """A hash for each run. Runs with equal `settings` share the first one's, unless a file differs between them.

    Their own hashes could differ just because one process had imported more than another.
    """
    pools: dict[str, list[list[Result]]] = {}
    hashes = []
    for run, own in zip(runs, settings):
        pool = [run]
        if recorded_code(run.summary):
            alike = pools.setdefault(own, [])
            pool = next((each for each in alike if not edited_files([*each, run])), pool)
            if pool[0] is run:
                alike.append(pool)
            else:
                pool.append(run)
        hashes.append(recorded_code(pool[0].summary).get("hash"))
    return hashes


def data_fingerprint(run: Result) -> Any:
    """None for a user's data, whose fingerprint would keep the seeds of one setting apart."""
    fingerprint = recorded_fingerprint(run.summary)
    return None if fingerprint and run.summary["data"].get("may_follow_seed") else fingerprint
