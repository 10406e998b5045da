"""What set a run apart from others with the same config. Only its summary tells."""

from __future__ import annotations

import math
from typing import Any

from ipu_core.config.parse import spell
from ipu_core.runs.saved import recorded_fingerprint

from .results import Result

_TRAINING_KEYS = ("epochs", "mixup_alpha", "optimizer.", "schedule.")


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


def data_fingerprint(run: Result) -> Any:
    return recorded_fingerprint(run.summary)
