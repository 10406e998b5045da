"""Sending a run's metrics to the experiment trackers that `logger` names."""

from __future__ import annotations

import contextlib
from typing import Any, Mapping, Sequence

from ipu_core.config.logger_keys import Logger
from ipu_core.interfaces import Callback
from ipu_core.runs.destinations import Source, check_installed
from ipu_core.runs.storage import StorageError
from ipu_core.runs.tracker import Tracker, finish

from ..loop import Loop
from ..summary import Summary
from .metrics import unscored_lines


def check_trackers(settings: Logger) -> None:
    """Raise InputError, before any file is written, for a tracker that is not installed."""
    check_installed(settings)


def build_trackers(settings: Logger, resolved: Mapping[str, Any], summary: Summary) -> dict[str, Callback]:
    return {"trackers": Trackers(settings, resolved, summary)} if settings.trackers else {}


class Trackers(Callback):
    """It comes after `MetricsFile`, and so reads a resumed run's lines once they have been rewound."""

    def __init__(self, settings: Logger, resolved: Mapping[str, Any], summary: Summary) -> None:
        has_new_code = any("code" in each["changes"] for each in summary.kept.get("resumes", [])[-1:])
        self._source = Source(settings, resolved, summary.folder.path.absolute(), has_new_code)
        self._summary = summary
        self._trackers: dict[str, Tracker] = {}
        self._unscored: list[dict[str, Any]] = []  # Held back, since not every tracker can add to a step.

    def on_start(self, loop: Loop) -> None:
        self._start(loop)
        self._summary.write(loop.results())

    def on_metrics(self, loop: Loop, lines: Sequence[Mapping[str, Any]]) -> None:
        pending = [*self._unscored, *map(dict, lines)]
        self._unscored = unscored_lines(loop, pending)
        self._log(pending[: len(pending) - len(self._unscored)])

    def on_evaluation_end(self, loop: Loop, scores: Mapping[str, float]) -> None:
        if self._unscored:
            self._log([{**self._unscored.pop(), **scores}])

    def on_end(self, loop: Loop, summary: Mapping[str, Any]) -> None:
        if not self._trackers:  # The run failed before our turn to start, which the trackers should show too.
            with contextlib.suppress(OSError):
                self._start(loop)
        finish(self._trackers.values(), summary, self._unscored)
        with contextlib.suppress(StorageError):
            self._summary.folder.write_summary({**summary, **self._summary.kept})

    def _start(self, loop: Loop) -> None:
        kept, history = self._summary.kept, self._summary.folder.read_metrics()
        for name in self._source.logger.trackers:
            self._trackers[name] = Tracker(name, self._source, kept.get(name))
            kept[name] = self._trackers[name].record
        self.on_metrics(loop, history)

    def _log(self, lines: Sequence[Mapping[str, Any]]) -> None:
        for tracker in self._trackers.values():
            tracker.log(lines)
