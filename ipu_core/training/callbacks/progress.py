"""Showing how far a run is."""

from __future__ import annotations

import logging
from typing import Any, Mapping, Sequence

from ipu_core.interfaces import Callback
from ipu_core.runs.progress import Progress

from ..loop import Loop

_log = logging.getLogger(__name__)


class ShowProgress(Callback):
    def __init__(self, display: Progress) -> None:
        self._display = display

    def on_call_end(self, loop: Loop, lines: Sequence[Mapping[str, Any]]) -> None:
        self._display.show(lines[-1])

    def on_evaluation_end(self, loop: Loop, scores: Mapping[str, float]) -> None:
        epoch = (loop.step - 1) // loop.steps.per_epoch + 1
        _log.info(
            f"epoch {epoch}/{loop.steps.epochs}  step {loop.step}  train_loss {loop.totals.train_loss:.4f}"
            + "".join(f"  {name} {value:.4f}" for name, value in scores.items())
        )
