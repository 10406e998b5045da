"""The score by which a run's evaluations are ranked, for its best checkpoint and for early stopping."""

from __future__ import annotations

from typing import Any, Collection, Mapping

from ipu_core.config import Config, InputError
from ipu_core.config.errors import no_such_score
from ipu_core.config.score_names import mode_of, score_name
from ipu_core.runs.scores import RENAMED, usual_monitor


def no_usual_score(known: Collection[str]) -> InputError:
    return InputError(
        "early_stopping.patience has no score to watch, since the run has no val_loss or val_accuracy. "
        f"Set monitor to one of {', '.join(known)}."
    )


class Monitor:
    def __init__(self, config: Config, target_kind: str | None) -> None:
        self._config, self._target_kind = config, target_kind

    def read(self, scores: Mapping[str, float], ends_epoch: bool) -> dict[str, Any] | None:
        """The `score`, `mode` and `value` of this evaluation, or None if nothing ranks it."""
        config, typed = self._config, self._config.monitor
        if typed is None:
            usual = usual_monitor(scores, self._target_kind)
            if usual is None and config.early_stopping.patience:
                raise no_usual_score(scores)
            return usual
        wanted = score_name(typed)
        for name in (wanted, typed, RENAMED + wanted, f"val_{typed}", f"{wanted}_epoch", f"train_{typed}_epoch"):
            if name in scores:
                return {"score": name, "mode": config.monitor_mode or mode_of(typed), "value": scores[name]}
        if ends_epoch or wanted.startswith("val_"):
            raise no_such_score(typed, scores)
        return None  # A module may log it only as an epoch ends.
