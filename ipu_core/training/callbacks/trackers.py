"""Sending a run's metrics to the experiment trackers that `logger` names."""

from __future__ import annotations

import contextlib
from typing import Any, Mapping, Sequence

from ipu_core.config.logger_keys import Logger
from ipu_core.interfaces import Callback
from ipu_core.runs import tracker
from ipu_core.runs.storage import StorageError
from ipu_core.runs.tracker import Tracker

from ..loop import Loop
from ..summary import Summary
from .metrics import unscored_lines


def check_trackers(settings: Logger) -> None:
    """Raise InputError, before any file is written, for a tracker that is not installed."""
    tracker.check_installed(settings)


def build_trackers(settings: Logger, resolved: Mapping[str, Any], summary: Summary) -> dict[str, Callback]:
    return {"wandb": WeightsAndBiases(settings, resolved, summary)} if settings.mode else {}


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
        self._unscored = unscored_lines(loop, lines)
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
