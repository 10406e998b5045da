"""One run, from top to bottom: load the data, build the model, place it, train, record."""

from __future__ import annotations

import contextlib
import logging
import platform
import sys
import time
from pathlib import Path
from typing import Any, Collection, Mapping

import numpy as np

import ipu_core
from ipu_core import backend
from ipu_core.config import Config, InputError, load_config
from ipu_core.config.schema import TENSORFLOW
from ipu_core.config.steps import Steps
from ipu_core.data import ImageData
from ipu_core.runs import folder as files
from ipu_core.runs.curves import draw_curves
from ipu_core.runs.progress import log_file, logging_to, throughput

from .components import Data, build, build_data
from .interruption import Interrupted, raising_on_signals
from .monitor import Diverged, Monitor
from .network import settle_pretrained
from .plan import describe_plan

_LIBRARIES = ("torch", "pytorch_lightning", "poptorch", "tensorflow", "keras", "numpy", "hydra")

_log = logging.getLogger(__name__)


def run(config: Config, resolved: Mapping[str, Any], path: Path, overridden: Collection[str] = ()) -> dict[str, Any]:
    """Returns the summary. Bad input and an interruption raise, once any folder has its status.

    `overridden` names the keys that the command line set.
    """
    started = time.monotonic()
    device = backend.select(config.device, tensorflow=config.trainer.target == TENSORFLOW)
    resolved, pretrained = settle_pretrained(config, resolved, overridden)
    if pretrained:
        config = load_config(resolved)
    data = build_data(config)
    steps = Steps(config, len(data.train))
    trainer = build(config.trainer, config, data, steps)

    folder = files.RunFolder(path, resolved)
    with contextlib.closing(folder), logging_to(log_file(path / files.LOG)):
        _log.info(describe_plan(config, str(device), data, steps, trainer, pretrained))
        monitor = Monitor(config, steps, data.val.labels if isinstance(data, ImageData) else None, folder)
        setting = {
            "device": device.kind,
            "emulated": device.emulated,
            "classes": list(data.classes),
            "layers_per_ipu": trainer.layers_per_ipu,
            "global_batch": config.ipu.global_batch,
            "device_iterations": config.ipu.device_iterations,
            **_data_record(data),
            "versions": _versions(),
        }

        def record(status: str, error: BaseException | None = None) -> dict[str, Any]:
            results = {**monitor.results(), "total_seconds": time.monotonic() - started}
            summary = {"status": status, "error": error and str(error), **results, **setting}
            folder.write_summary(summary)
            if status != "running":
                _report(summary, path)
            return summary

        try:
            with raising_on_signals(), contextlib.closing(monitor):
                record("running")
                trainer.fit(monitor)
                folder.write(files.WEIGHTS, trainer.serialized_weights())
                folder.write(files.CURVES, draw_curves(folder.read_metrics()))
        except Diverged as error:
            folder.write(files.CURVES, draw_curves(folder.read_metrics()))
            return record("diverged", error)
        except Interrupted as error:
            record("interrupted", error)
            raise
        except InputError as error:
            record("failed", error)
            raise
        except Exception as error:
            _log.exception("Training raised an error:")
            return record("failed", error)
        return record("finished")


def _data_record(data: Data) -> dict[str, Any]:
    if not isinstance(data, ImageData):
        return {}
    pixels = {name: np.asarray(getattr(data, name)).tolist() for name in ("mean", "std")}
    return {"data": data.record, "preprocessing": {**data.preprocessing.to_json(), **pixels}}


def _report(summary: Mapping[str, Any], path: Path) -> None:
    if summary["status"] == "finished":
        where = f"{summary['device']}{', as IPU emulation' if summary['emulated'] else ''}"
        names = [name for name in sorted(summary) if name.startswith("val_") and name != "val_samples"]
        scores = " and ".join(f"{name} {summary[name]:.4f}" for name in names if summary[name] is not None)
        _log.info(
            f"Finished {summary['steps']:,} steps on {where}: {scores} over {summary['val_samples']:,} samples\n"
            f"Trained for {summary['train_seconds']:.1f} s at {throughput(summary['samples_per_second'])}, "
            f"and compiled for {summary['compile_seconds']:.1f} s\n"
            f"Global batch {summary['global_batch']:,}, device iterations {summary['device_iterations']}, "
            f"{summary['total_seconds']:.1f} s in all"
        )
        if summary.get("saturated_steps"):
            _log.warning(f"Warning: float16 values saturated in {summary['saturated_steps']:,} of the steps.")
    else:
        advice = " Try a lower optimizer.lr, or a warm-up." if summary["status"] == "diverged" else ""
        _log.error(f"The run ended as {summary['status']}. {summary['error']}{advice}")
    _log.info(f"Run folder: {path}")


def _versions() -> dict[str, str]:
    libraries = {name: str(getattr(sys.modules[name], "__version__", "")) for name in _LIBRARIES if name in sys.modules}
    return {"python": platform.python_version(), "ipu_core": ipu_core.__version__, **libraries}
