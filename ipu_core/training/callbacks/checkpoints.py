"""When checkpoints are written, and writing them."""

from __future__ import annotations

from typing import Any, Mapping, Sequence

from ipu_core.config.schema import Checkpointing
from ipu_core.interfaces import Callback, Trainer

from ..loop import Loop
from ..summary import Summary
from ..whole_files import contribute, whole_file


class Checkpoints(Callback):
    """Only the first process has a `summary`, and writes."""

    def __init__(self, settings: Checkpointing, trainer: Trainer, summary: Summary | None) -> None:
        self._settings = settings
        self._trainer = trainer
        self._summary = summary

    def on_call_end(self, loop: Loop, lines: Sequence[Mapping[str, Any]]) -> None:
        if loop.has_reached(self._settings.every_steps):
            loop.request_save()

    def on_evaluation_end(self, loop: Loop, scores: Mapping[str, float]) -> None:
        loop.request_save()

    def on_save(self, loop: Loop, progress: Mapping[str, Any]) -> None:
        state = self._trainer.state_dict()  # This also hands each replica's part to the first pipeline.
        if self._summary:
            folder, progress = self._summary.folder, {**progress, **self._summary.surroundings()}
            folder.flush_metrics()
            folder.checkpoints.write(
                progress, whole_file(self._trainer.weights()), whole_file(state), self._settings.keep
            )
            self._summary.write(loop.results())
        else:
            contribute(self._trainer.weights)
            contribute(lambda: state)
