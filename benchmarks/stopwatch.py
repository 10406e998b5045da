"""A callback that times a run's steps from outside, as `stock_trainer.py` times its own."""

from __future__ import annotations

import json
import time
from pathlib import Path
from typing import Any

import ipu_core


class Stopwatch(ipu_core.Callback):
    """Writes the wall clock and the CPU time at the end of each call."""

    def __init__(self, file: str) -> None:
        self._file = Path(file)
        self._times: list[tuple[float, float]] = []

    def on_call_end(self, loop: Any, lines: Any) -> None:
        self._times.append((time.perf_counter(), time.process_time()))

    def on_end(self, loop: Any, summary: Any) -> None:
        self._file.write_text(json.dumps(self._times))
