"""Writing each step's line to metrics.jsonl."""

from __future__ import annotations

import logging
from typing import Any, Mapping, Sequence

from ipu_core.interfaces import Callback
from ipu_core.runs.folder import RunFolder

from ..loop import Loop

_log = logging.getLogger(__name__)


class MetricsFile(Callback):
    def __init__(self, folder: RunFolder) -> None:
        self._folder = folder
        self._unscored: list[dict[str, Any]] = []

    def on_start(self, loop: Loop) -> None:
        lines = self._folder.rewind_metrics(loop.step)
        self._unscored = unscored_lines(loop, lines)
        if len(lines) != loop.step:
            _log.warning(f"Warning: the metrics have only {len(lines):,} of the first {loop.step:,} steps.")

    def on_metrics(self, loop: Loop, lines: Sequence[Mapping[str, Any]]) -> None:
        self._folder.append_metrics(lines)

    def on_evaluation_end(self, loop: Loop, scores: Mapping[str, float]) -> None:
        if self._unscored:
            self._folder.replace_last_metrics({**self._unscored.pop(), **scores})


def unscored_lines(loop: Loop, lines: list[dict[str, Any]]) -> list[dict[str, Any]]:
    """The last line, if the run was stopped before that step had its scores."""
    return [line for line in lines[-1:] if loop.awaits_scores and line["step"] == loop.step]
