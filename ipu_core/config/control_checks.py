"""Checks on the keys that name a score, or act on one."""

from __future__ import annotations

from typing import Iterator

from .schema import LIGHTNING, Config
from .score_names import mode_of, score_name


def control_problems(config: Config) -> Iterator[str]:
    monitor = config.monitor
    if monitor is None and config.monitor_mode:
        yield "monitor_mode needs monitor, the name of a score."
    if monitor and score_name(monitor).startswith("test_"):
        yield f"monitor={monitor} would choose by the test split, which is scored only once. Use a val_ score."
    elif monitor and not (config.monitor_mode or mode_of(monitor)):
        yield (
            f"monitor={monitor} does not say whether more is better, as val_loss, val_accuracy or val_f1 would. "
            "Check the name, and add monitor_mode=min or monitor_mode=max."
        )
    if config.early_stopping.min_delta and config.early_stopping.patience is None:
        yield "early_stopping.min_delta needs early_stopping.patience. Set that, or early_stopping.min_delta=0."
    for bound in config.require.bounds if config.trainer.target != LIGHTNING else ():  # A module may log any name.
        if not bound.score.startswith(("val_", "test_")) and bound.score != "train_loss":
            yield f"{bound.key} must bound one of the scores (val_NAME, test_NAME or train_loss)."
