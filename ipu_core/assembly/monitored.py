"""Refusing, before any training, a `monitor` that no evaluation will give."""

from __future__ import annotations

from typing import Any

from ipu_core.config import Config, InputError
from ipu_core.config.errors import no_such_score
from ipu_core.config.score_names import score_name


def check_monitor(task: Any, config: Config, has_validation: bool) -> None:
    """A LightningModule's hooks may log anything, so only its first evaluation can tell."""
    name = score_name(config.monitor or "train_loss")
    if not config.monitor or name == "train_loss" or task.needs_lightning:
        return
    if not has_validation:
        raise no_such_score(config.monitor, ["train_loss"])
    if config.task.is_ours:
        known = [*(f"val_{each}" for each in (*task.scores, *config.metrics)), "train_loss"]
        if name not in known and not name.startswith(tuple(f"val_{each}_" for each in config.metrics)):
            raise no_such_score(config.monitor, known)
    elif name.startswith("val_"):  # The task checks this as its evaluation is traced.
        required = {**task.settings.required, f"monitor={config.monitor}": name[len("val_") :]}
        task.settings = task.settings._replace(required=required)
    else:
        raise InputError(f"monitor={config.monitor} must be train_loss, or val_NAME for a metric of {config.task}.")
