"""Where each step's metrics go: metrics.jsonl, and W&B."""

from __future__ import annotations

import contextlib
import logging
from typing import Any, Mapping, Sequence

from ipu_core.config.schema import Logger
from ipu_core.interfaces import Callback
from ipu_core.runs.folder import RunFolder
from ipu_core.runs.storage import StorageError
from ipu_core.runs.tracker import Tracker

from ..loop import Loop
from ..summary import Summary

_log = logging.getLogger(__name__)


class MetricsFile(Callback):
    def __init__(self, folder: RunFolder) -> None:
        self._folder = folder
        self._unscored: list[dict[str, Any]] = []

    def on_start(self, loop: Loop) -> None:
        lines = self._folder.rewind_metrics(loop.step)
        self._unscored = _unscored(loop, lines)
        if len(lines) != loop.step:
            _log.warning(f"Warning: the metrics have only {len(lines):,} of the first {loop.step:,} steps.")

    def on_metrics(self, loop: Loop, lines: Sequence[Mapping[str, Any]]) -> None:
        self._folder.append_metrics(lines)

    def on_evaluation_end(self, loop: Loop, scores: Mapping[str, float]) -> None:
        if self._unscored:
            self._folder.replace_last_metrics({**self._unscored.pop(), **scores})


class WeightsAndBiases(Callback):
    """It comes after `MetricsFile`, and so reads a resumed run's lines once they have been rewound."""

    def __init__(self, settings: Logger, resolved: Mapping[str, Any], summary: Summary) -> None:
        self._settings = settings
        self._resolved = resolved
        self._summary = summary
        self._tracker: Any = None
        self._unscored: list[dict[str, Any]] = []

    def on_start(self, loop: Loop) -> None:
        summary, lines = self._summary, self._summary.folder.read_metrics()
        self._unscored = _unscored(loop, lines)
        history = lines[: len(lines) - len(self._unscored)]
        self._tracker = Tracker(self._settings, self._resolved, summary.folder.path, summary.kept.get("wandb"), history)
        summary.kept["wandb"] = self._tracker.record
        summary.write(loop.results())

    def on_metrics(self, loop: Loop, lines: Sequence[Mapping[str, Any]]) -> None:
        self._tracker.log(lines)

    def on_evaluation_end(self, loop: Loop, scores: Mapping[str, float]) -> None:
        if self._unscored:
            self._tracker.log([{**self._unscored.pop(), **scores}])

    def on_end(self, loop: Loop, summary: Mapping[str, Any]) -> None:
        if self._tracker:
            before = dict(self._tracker.record)
            self._tracker.finish(summary, summary["exit_code"])
            if self._tracker.record != before:
                with contextlib.suppress(StorageError):
                    self._summary.folder.write_summary({**summary, "wandb": self._tracker.record})


def _unscored(loop: Loop, lines: list[dict[str, Any]]) -> list[dict[str, Any]]:
    """The last line, if the run was stopped before that step had its scores."""
    return [line for line in lines[-1:] if loop.awaits_scores and line["step"] == loop.step]
