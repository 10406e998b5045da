"""A run's summary.json: its setting, its results so far, and how it ended."""

from __future__ import annotations

import platform
import sys
import time
from typing import Any, Mapping

import torch

import ipu_core
from ipu_core import processes
from ipu_core.backend import Device
from ipu_core.config import Config
from ipu_core.config.steps import ENDLESS
from ipu_core.interfaces import Data, Trainer
from ipu_core.runs import outcome
from ipu_core.runs.code import describe_code, with_later_imports
from ipu_core.runs.folder import RunFolder
from ipu_core.runs.storage import StorageError

_SURROUNDINGS = ("device", "processor", "versions", "samples", "data", "code", "target_kind")
_LIBRARIES = ("torch", "pytorch_lightning", "poptorch", "tensorflow", "keras", "numpy", "hydra")


class Summary:
    """`earlier` is the summary before a resume. Only the first process has one of these."""

    def __init__(
        self, config: Config, folder: RunFolder, setting: Mapping[str, Any], started: float, earlier: Mapping[str, Any]
    ) -> None:
        self.folder = folder
        self.kept = {name: earlier[name] for name in ("resumes", "wandb", "mlflow", "tensorboard") if name in earlier}
        self._config = config
        self._setting = dict(setting)
        self._started = started - (earlier.get("total_seconds") or 0.0)

    def surroundings(self) -> dict[str, Any]:
        """What a checkpoint keeps of the setting, so that a resume can tell what has changed around the run."""
        self._setting["code"] = with_later_imports(self._setting.get("code"))
        return {name: self._setting.get(name) for name in _SURROUNDINGS}

    def write(self, results: Mapping[str, Any]) -> None:
        self.folder.write_summary(self._content(results, "running"))

    def end(
        self, results: Mapping[str, Any], status: str, error: BaseException | None = None, code: int | None = None
    ) -> dict[str, Any]:
        """Write the last summary, print it, and return it. Without a `code`, the run's requirements decide that."""
        code = outcome.finished_code(self._config.require, {**self._setting, **results}) if code is None else code
        summary = self._content(results, status, error, code)
        try:
            self.folder.write_summary(summary)
        except StorageError as unwritten:
            code = outcome.FAILED if status == "finished" else code
            summary = self._content(results, "failed" if status == "finished" else status, error or unwritten, code)
        outcome.report(summary, self.folder.path, self._config)
        return summary

    def _content(
        self, results: Mapping[str, Any], status: str, error: BaseException | None = None, code: int | None = None
    ) -> dict[str, Any]:
        stored = self.folder.checkpoints
        last, best = next(reversed(stored.paths()), None), stored.best()
        return {
            "status": status,
            "error": error and str(error),
            "exit_code": code,
            **results,
            "total_seconds": time.monotonic() - self._started,
            "last_checkpoint": last and last.name,
            "best_checkpoint": best and best.name,
            **self._setting,
            **self.kept,
        }


def describe_setting(config: Config, device: Device, data: Data, trainer: Trainer) -> dict[str, Any]:
    libraries = {name: str(getattr(sys.modules[name], "__version__", "")) for name in _LIBRARIES if name in sys.modules}
    return {
        "device": device.kind,
        "emulated": device.emulated,
        "processor": device.gpu_name or _processor(),
        "processes": processes.current().size,
        "distributed": processes.current().library,
        "classes": list(data.classes),
        **({"target_kind": data.target_kind} if data.target_kind else {}),
        "samples": {
            name: None if len(split) == ENDLESS else len(split)
            for name, split in (("train", data.train), ("val", data.val), ("test", data.test))
            if split is not None
        },
        "layers_per_ipu": trainer.layout.layers_per_ipu,
        "verdict": trainer.layout.estimate and trainer.layout.estimate.verdict,
        "global_batch": config.ipu.global_batch,
        "device_iterations": config.ipu.device_iterations,
        "versions": {"python": platform.python_version(), "ipu_core": ipu_core.__version__, **libraries},
        "code": describe_code(config),
        **({"fitted": data.fitted} if data.fitted else {}),
        **data.describe(),
    }


def _processor() -> str:
    """With its vector instructions, where torch names them, since they decide the order of float32 sums."""
    capability = getattr(getattr(torch.backends, "cpu", None), "get_cpu_capability", str)
    return f"{platform.machine()} {capability()}".strip()
