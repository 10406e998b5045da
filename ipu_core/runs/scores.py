"""Which of an evaluation's results are scores, the names that they are kept under, and which of them ranks a run."""

from __future__ import annotations

import numbers
from typing import Any, Collection, Mapping

# The keys that a line of metrics, a summary or `evaluate --json` has for its own use.
_TAKEN = """
step epoch lr train_loss samples_per_second step_seconds data_wait_share loss_scale saturated_steps
format status error exit_code steps stopped_early monitor other_scores val_samples train_seconds compile_seconds
total_seconds threads matmul fused_micro_batches processes distributed last_checkpoint best_checkpoint device emulated
processor classes target_kind samples layers_per_ipu verdict global_batch device_iterations versions code fitted data
preprocessing resumes overridden wandb mlflow tensorboard run weights compute recorded changed_files picture
stage_processes
"""
TAKEN = frozenset(_TAKEN.split())
RENAMED = "logged_"

# For these kinds of target, the share of tokens that are right is not what people report.
_BEST_BY = {"next_token": "val_loss", "masked_token": "val_loss", "token_class": "val_f1"}


def numbers_among(values: Mapping[str, Any], taken: Collection[str] = ()) -> dict[str, float]:
    """Without details such as a confusion matrix. A name that is taken, or is a test score's, gets a prefix."""
    return {
        RENAMED + name if name in TAKEN or name in taken or name.startswith("test_") else name: float(value)
        for name, value in values.items()
        if name != "val_samples" and (isinstance(value, numbers.Real) or getattr(value, "ndim", None) == 0)
    }


def other_scores(summary: Mapping[str, Any]) -> list[str]:
    """The names of the last evaluation's scores that do not start with `val_`."""
    names = summary.get("other_scores")
    return [name for name in names if isinstance(name, str) and name in summary] if isinstance(names, list) else []


def usual_monitor(scores: Mapping[str, Any], target_kind: str | None) -> dict[str, Any] | None:
    """The `score`, `mode` and `value` that rank an evaluation where `monitor` is not set. None if it has none."""
    for name in (_BEST_BY.get(str(target_kind), "val_accuracy"), "val_loss"):
        if scores.get(name) is not None:
            return {"score": name, "mode": "min" if name == "val_loss" else "max", "value": scores[name]}
    return None
