"""One run, from top to bottom: load the data, build the model, place it, train, record."""

from __future__ import annotations

import contextlib
import logging
import time
from pathlib import Path
from typing import Any, Collection, Mapping, NamedTuple

from ipu_core import backend, processes
from ipu_core.assembly.components import Data, build, build_data, import_trainer
from ipu_core.assembly.footprint import check_footprint
from ipu_core.assembly.network import settle_pretrained
from ipu_core.config import Config, load_config
from ipu_core.config.schema import TENSORFLOW
from ipu_core.config.steps import Steps
from ipu_core.data.user_dataset import OwnData
from ipu_core.processes import ProcessFailed
from ipu_core.processes.signals import Interrupted, signals
from ipu_core.runs import folder as files
from ipu_core.runs import outcome, tracker
from ipu_core.runs.checkpoints import Checkpoint
from ipu_core.runs.curves import draw_curves
from ipu_core.runs.progress import log_file, logging_to
from ipu_core.runs.saved import weights_at
from ipu_core.runs.storage import StorageError
from ipu_core.runs.tensor_files import read_tensors

from .distributed import check_same_run, own_ending, stop_others
from .execution_report import poplar_reporting, write_report
from .loop import Diverged, Monitor
from .plan_text import describe_plan
from .summary import Record, Unrecorded, describe_setting

_SEE_PLAN = "`ipu-core plan`, with the same overrides, says more."

_log = logging.getLogger(__name__)


class Prepared(NamedTuple):
    config: Config
    resolved: Mapping[str, Any]  # As config.yaml holds it.
    steps: Steps
    trainer: Any
    plan: str
    setting: dict[str, Any]  # The part of the summary that training does not change.
    started: float


def run(config: Config, resolved: Mapping[str, Any], path: Path, overridden: Collection[str] = ()) -> int:
    """A new run. Returns the exit code. `overridden` names the keys that the command line set."""
    try:
        with signals.stopping_at_once():
            prepared = prepare(config, resolved, overridden)
    except (Interrupted, ProcessFailed) as stop:
        status, cause, code = stop_others(stop)
        if status != "interrupted" or not processes.is_first():
            raise
        return _stopped_early(config, resolved, path, overridden, cause, code)
    if misses_fit(prepared):
        with contextlib.suppress(OSError):
            path.rmdir()  # Hydra made it, and it is still empty.
        return outcome.REQUIREMENT_MISSED
    if not processes.is_first():
        return follow(prepared)
    with contextlib.closing(files.RunFolder(path, prepared.resolved)) as folder:
        return train(prepared, folder)


def prepare(
    config: Config,
    resolved: Mapping[str, Any],
    overridden: Collection[str],
    checkpoint: Checkpoint | None = None,
    data: Data | None = None,
) -> Prepared:
    """All that can refuse a run, before anything is written."""
    started = time.monotonic()
    tracker.check_installed(config.logger)
    device = backend.select(config.device, tensorflow=config.trainer.target == TENSORFLOW, is_strict=config.ipu.strict)
    import_trainer(config)
    notes: list[str] = []
    weights = checkpoint.weights if checkpoint else None
    if checkpoint is None and config.weights_from:
        weights, source = weights_at(Path(config.weights_from))
        notes = [str(source)]
    elif checkpoint is None:
        resolved, notes = settle_pretrained(config, resolved, overridden)
        config = load_config(resolved, processes=None)
    data = build_data(config) if data is None else data
    check_same_run(config, data, checkpoint.progress["step"] if checkpoint else 0)
    steps = Steps(config, len(data.train))
    check_footprint(config, data, on_cpu=device.kind == "cpu", training=True)
    trainer = build(config.trainer, config, data, steps, *([] if weights is None else [read_tensors(weights)]))
    if checkpoint:
        trainer.restore(read_tensors(checkpoint.state), checkpoint.progress["runtime"])
    elif isinstance(data, OwnData):
        data.val.check_samples()
    plan = describe_plan(config, str(device), data, steps, trainer, notes)
    return Prepared(config, resolved, steps, trainer, plan, describe_setting(config, device, data, trainer), started)


def misses_fit(prepared: Prepared) -> bool:
    """Whether `require.fits` stops the run before it starts. If so, it says why."""
    missed = outcome.missed_fit(prepared.config.require, prepared.setting["verdict"], prepared.trainer.layout.breaches)
    if missed:
        _log.info(prepared.plan)
    for each in missed:
        _log.error(f"Requirement not met: {each}. {_SEE_PLAN}")
    return bool(missed)


def train(
    prepared: Prepared,
    folder: files.RunFolder,
    progress: Mapping[str, Any] | None = None,
    earlier: Mapping[str, Any] | None = None,
    notes: Collection[str] = (),
    warnings: Collection[str] = (),
) -> int:
    """To the end, from a checkpoint's `progress` or from the start. `earlier` is the summary before a resume."""
    config, trainer = prepared.config, prepared.trainer
    if prepared.setting["verdict"] == "too_large":
        warnings = [*warnings, f"Warning: by our estimate, a real IPU would not hold this run. {_SEE_PLAN}"]
    on_ipu = not prepared.setting["emulated"]
    with logging_to(log_file(folder.path / files.LOG)):
        _log.info("\n".join([prepared.plan, *notes]))
        for warning in warnings:
            _log.warning(warning)
        for warning in trainer.layout.warnings:
            backend.strict.warn_once(warning)
        record = Record(config, prepared.resolved, folder, prepared.setting, prepared.started, earlier or {})
        monitor = Monitor(config, prepared.steps, record, trainer, progress)
        try:
            reporting = poplar_reporting(folder) if config.ipu.report and on_ipu else contextlib.nullcontext()
            with contextlib.closing(monitor), reporting:
                monitor.begin()
                if config.ipu.report:
                    with signals.stopping_at_once():
                        write_report(config, trainer.layout, folder)
                _fit(prepared, monitor)
                folder.write(files.WEIGHTS, trainer.serialized_weights())
                folder.write(files.CURVES, draw_curves(folder.read_metrics()))
        except (Interrupted, Exception) as error:
            return record.end(monitor.results(), *_ending(error, monitor, folder))
        return record.end(monitor.results(), "finished")


def follow(prepared: Prepared, progress: Mapping[str, Any] | None = None) -> int:
    """As `train`, in a process that leaves the folder, and the verdict, to the first."""
    monitor = Monitor(prepared.config, prepared.steps, Unrecorded(), prepared.trainer, progress)
    try:
        with contextlib.closing(monitor):
            _fit(prepared, monitor)
    except (Interrupted, Exception) as error:
        return _ending(error, monitor, None)[2]
    return outcome.FINISHED


def _fit(prepared: Prepared, monitor: Monitor) -> None:
    if monitor.awaits_scores:
        with signals.stopping_at_once():
            scores = prepared.trainer.evaluate()
        monitor.record_scores(scores)
    try:
        if monitor.step < prepared.steps.total:
            prepared.trainer.fit(monitor)
    except Exception as error:
        monitor.save_despite(error)
        raise


def _ending(error: BaseException, monitor: Monitor, folder: files.RunFolder | None) -> tuple[str, BaseException, int]:
    status = "diverged" if isinstance(error, Diverged) else None
    ending = own_ending(error, status) if monitor.has_stopped_all else stop_others(error, status)
    if folder and ending[0] == "diverged":
        with contextlib.suppress(StorageError):
            folder.write(files.CURVES, draw_curves(folder.read_metrics()))
    return ending


def _stopped_early(
    config: Config, resolved: Mapping[str, Any], path: Path, overridden: Collection[str], stop: BaseException, code: int
) -> int:
    """Leave enough for `resume` to start the run."""
    summary = {"status": "interrupted", "error": str(stop), "exit_code": code, "steps": 0}
    with contextlib.closing(files.RunFolder(path, resolved)) as folder:
        folder.write_summary({**summary, "overridden": sorted(overridden)})
    outcome.report(summary, path, config)
    return code
