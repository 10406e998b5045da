"""Finishing a run whose monitored score has stopped improving."""

from __future__ import annotations

import logging
import math
from typing import Any, Mapping

from ipu_core.config import schema
from ipu_core.interfaces import Callback

from ..loop import Loop

NAME = "early_stopping"  # Under which a checkpoint keeps its state.

_log = logging.getLogger(__name__)


class EarlyStopping(Callback):
    """It keeps every evaluation's score, even with no patience, so that a resume can judge them by new settings."""

    def __init__(self, settings: schema.EarlyStopping) -> None:
        self._settings = settings
        self._merits: list[float] = []  # The scores, negated if less is better.

    @property
    def waited(self) -> int:
        """How many of the last evaluations were no improvement."""
        best, waited = -math.inf, 0
        for merit in self._merits:
            best, waited = (merit, 0) if merit - self._settings.min_delta > best else (best, waited + 1)
        return waited

    @property
    def has_run_out(self) -> bool:
        return self._settings.patience is not None and self.waited >= self._settings.patience

    def on_start(self, loop: Loop) -> None:
        # The run was killed between its last checkpoint and its summary.
        if self.has_run_out and loop.totals.scored_step == loop.step:
            loop.request_stop()

    def on_evaluation_end(self, loop: Loop, scores: Mapping[str, float]) -> None:
        monitored = loop.totals.monitored
        if not monitored:
            return
        name, value = monitored["score"], monitored["value"]
        self._merits.append(value if monitored["mode"] == "max" else -value)
        if math.isnan(value):
            _log.warning(f"Warning: {name} is undefined after step {loop.step}, which counts as no improvement.")
        if self.has_run_out:
            loop.request_stop()

    def state_dict(self) -> dict[str, Any]:
        return {"merits": self._merits} if self._merits else {}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._merits = state["merits"]
