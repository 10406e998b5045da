"""`ipu.report=true`: our execution report, and on an IPU Poplar's own too."""

from __future__ import annotations

import contextlib
import json
import logging
import os
from typing import Iterator

from ipu_core.backend import profiling
from ipu_core.config import Config, InputError
from ipu_core.planner import Layout
from ipu_core.runs.folder import RunFolder

_VARIABLE = "POPLAR_ENGINE_OPTIONS"
_POPLAR_FOLDER = "poplar_report"

_log = logging.getLogger(__name__)


def write_report(config: Config, layout: Layout, folder: RunFolder, measured: profiling.Measured | None = None) -> None:
    if layout.estimate is None:
        _log.warning(f"Warning: ipu.report has no page to write. {layout.note}")
        return
    ipu, precision = config.ipu, config.precision
    setting = (
        f"Layers per IPU {layout.layers_per_ipu}, micro batch {ipu.micro_batch}, accumulation "
        f"{ipu.gradient_accumulation}, replicas {ipu.replicas}, {precision.compute} with {precision.weights} weights."
    )
    notes = [f"Run {folder.path.name}. {setting} {layout.note}"]
    folder.write(profiling.REPORT, profiling.report_page(layout.estimate, config.model.target, notes, measured))
    if measured is None:
        _log.info(f"Execution report: {folder.path / profiling.REPORT}")


@contextlib.contextmanager
def poplar_reporting(folder: RunFolder, wanted: bool) -> Iterator[None]:
    """Poplar reads this variable as it compiles, under PopTorch and TensorFlow alike. The user's own entries win."""
    if not wanted:
        yield
        return
    before = os.environ.get(_VARIABLE)
    ours = {"autoReport.all": "true", "autoReport.directory": str(folder.path / _POPLAR_FOLDER)}
    try:
        os.environ[_VARIABLE] = json.dumps({**ours, **json.loads(before or "{}")})
    except (ValueError, TypeError) as error:
        raise InputError(f"The environment's {_VARIABLE} must be a JSON object, but is {before}") from error
    try:
        yield
    finally:
        del os.environ[_VARIABLE]
        os.environ.update({} if before is None else {_VARIABLE: before})
