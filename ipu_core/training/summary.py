"""Where a run's news goes: its metrics, checkpoints and summary, and W&B."""

from __future__ import annotations

import contextlib
import logging
import platform
import sys
import time
from typing import Any, Mapping, Sequence

import numpy as np
import torch

import ipu_core
from ipu_core import processes
from ipu_core.assembly.components import Data
from ipu_core.backend import Device
from ipu_core.config import Config
from ipu_core.data import ImageData
from ipu_core.runs import outcome
from ipu_core.runs.code import describe_code, with_later_imports
from ipu_core.runs.folder import WEIGHTS, RunFolder
from ipu_core.runs.storage import StorageError, storing
from ipu_core.runs.tracker import Tracker

# What a checkpoint keeps of the setting, so that a resume can tell what has changed around the run.
SURROUNDINGS = ("device", "processor", "versions", "samples", "data", "code")
_LIBRARIES = ("torch", "pytorch_lightning", "poptorch", "tensorflow", "keras", "numpy", "hydra")

_log = logging.getLogger(__name__)


class Record:
    def __init__(
        self,
        config: Config,
        resolved: Mapping[str, Any],
        folder: RunFolder,
        setting: Mapping[str, Any],
        started: float,
        earlier: Mapping[str, Any],
    ) -> None:
        self._config = config
        self._resolved = resolved
        self._folder = folder
        self._setting = setting
        self._earlier = earlier
        self._started = started - (earlier.get("total_seconds") or 0.0)
        self._tracker: Tracker | None = None

    def begin(self, results: Mapping[str, Any], reopens_last_line: bool) -> list[dict[str, Any]]:
        """Go back to the results' step. Returns that step's line if it is still to get its scores."""
        folder, step = self._folder, results["steps"]
        self._folder.write_summary(self._summary(results, "running"))
        with storing(folder.path / WEIGHTS):
            (folder.path / WEIGHTS).unlink(missing_ok=True)  # Those of an earlier end would pass for this one's.
        history = folder.rewind_metrics(step)
        last = history[-1:] if reopens_last_line and history and history[-1]["step"] == step else []
        history = history[: len(history) - len(last)]
        if len(history) + len(last) != step:
            _log.warning(f"Warning: the metrics have only {len(history) + len(last):,} of the first {step:,} steps.")
        if self._config.logger.mode:
            self._tracker = Tracker(
                self._config.logger, self._resolved, folder.path, self._earlier.get("wandb"), history
            )
            self._folder.write_summary(self._summary(results, "running"))
        return last

    def rescore(self, line: Mapping[str, Any]) -> None:
        """Put in place of the last line, which a stop left without its scores."""
        self._folder.replace_last_metrics(line)
        if self._tracker:
            self._tracker.log([line])

    def metrics(self, lines: Sequence[Mapping[str, Any]]) -> None:
        self._folder.append_metrics(lines)
        if self._tracker and lines:
            self._tracker.log(lines)

    def checkpoint(self, trainer: Any, progress: Mapping[str, Any], results: Mapping[str, Any]) -> None:
        self._folder.flush_metrics()
        self._setting = {**self._setting, "code": with_later_imports(self._setting.get("code"))}
        around = {name: self._setting.get(name) for name in SURROUNDINGS}
        weights, state = trainer.serialized_weights(), trainer.serialized_state()
        self._folder.checkpoints.write({**progress, **around}, weights, state, self._config.checkpoint.keep)
        self._folder.write_summary(self._summary(results, "running"))

    def end(
        self, results: Mapping[str, Any], status: str, error: BaseException | None = None, code: int | None = None
    ) -> int:
        """Returns the exit code."""
        code = outcome.finished_code(self._config.require, {**self._setting, **results}) if code is None else code
        summary = self._summary(results, status, error, code)
        try:
            self._folder.write_summary(summary)
        except StorageError as unwritten:
            code = outcome.FAILED if status == "finished" else code
            summary = self._summary(results, "failed" if status == "finished" else status, error or unwritten, code)
        outcome.report(summary, self._folder.path, self._config)
        if self._tracker:
            before = dict(self._tracker.record)
            self._tracker.finish(summary, code)
            if self._tracker.record != before:
                with contextlib.suppress(StorageError):
                    self._folder.write_summary({**summary, "wandb": self._tracker.record})
        return code

    def _summary(
        self, results: Mapping[str, Any], status: str, error: BaseException | None = None, code: int | None = None
    ) -> dict[str, Any]:
        stored = self._folder.checkpoints
        last, best = next(reversed(stored.paths()), None), stored.best()
        carried = {name: self._earlier[name] for name in ("resumes", "wandb") if name in self._earlier}
        return {
            "status": status,
            "error": error and str(error),
            "exit_code": code,
            **results,
            "total_seconds": time.monotonic() - self._started,
            "last_checkpoint": last and last.name,
            "best_checkpoint": best and best.name,
            **self._setting,
            **carried,
            **({"wandb": self._tracker.record} if self._tracker else {}),
        }


class Unrecorded:
    """In place of a record, in every process but the first."""

    def begin(self, results: Mapping[str, Any], reopens_last_line: bool) -> list[dict[str, Any]]:
        return []

    def rescore(self, line: Mapping[str, Any]) -> None:
        pass

    def metrics(self, lines: Sequence[Mapping[str, Any]]) -> None:
        pass

    def checkpoint(self, trainer: Any, progress: Mapping[str, Any], results: Mapping[str, Any]) -> None:
        trainer.serialized_state()  # That hands this process's part of it to the first.


def describe_setting(config: Config, device: Device, data: Data, trainer: Any) -> dict[str, Any]:
    libraries = {name: str(getattr(sys.modules[name], "__version__", "")) for name in _LIBRARIES if name in sys.modules}
    setting = {
        "device": device.kind,
        "emulated": device.emulated,
        "processor": device.gpu_name or _processor(),
        "processes": processes.current().size,
        "distributed": processes.current().library,
        "classes": list(data.classes),
        "samples": {"train": len(data.train), "val": len(data.val)},
        "layers_per_ipu": trainer.layers_per_ipu,
        "verdict": trainer.layout.estimate and trainer.layout.estimate.verdict,
        "global_batch": config.ipu.global_batch,
        "device_iterations": config.ipu.device_iterations,
        "versions": {"python": platform.python_version(), "ipu_core": ipu_core.__version__, **libraries},
        "code": describe_code(config),
    }
    if not isinstance(data, ImageData):
        return setting
    pixels = {name: np.asarray(getattr(data, name)).tolist() for name in ("mean", "std")}
    return {**setting, "data": data.record, "preprocessing": {**data.preprocessing.to_json(), **pixels}}


def _processor() -> str:
    """With its vector instructions, where torch names them, since they decide the order of float32 sums."""
    capability = getattr(getattr(torch.backends, "cpu", None), "get_cpu_capability", str)
    return f"{platform.machine()} {capability()}".strip()
