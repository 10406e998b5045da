"""Adding the measured timeline of a pipeline's processes to the execution report."""

from __future__ import annotations

from typing import Any, Mapping, Sequence

from ipu_core import processes
from ipu_core.backend import profiling
from ipu_core.config import Config
from ipu_core.interfaces import Callback
from ipu_core.runs.folder import RunFolder

from ..execution_report import write_report
from ..loop import Loop

_MEASURED_CALL = 3  # The first ones are slowed by fresh memory.


class MeasuredTimeline(Callback):
    """Only the first process has the `folder`."""

    def __init__(self, config: Config, trainer: Any, folder: RunFolder | None) -> None:
        self._config, self._trainer, self._folder = config, trainer, folder
        self._calls = 0

    def on_call_end(self, loop: Loop, lines: Sequence[Mapping[str, Any]]) -> None:
        self._calls += 1
        if self._calls == _MEASURED_CALL or (self._calls < _MEASURED_CALL and loop.is_finished):
            each = processes.across_stages().gather_json(self._trainer.timed_passes())
            if self._folder:
                write_report(self._config, self._trainer.layout, self._folder, profiling.Measured.of(loop.step, each))
            processes.current().barrier()  # So that the others do not time their wait as training.
