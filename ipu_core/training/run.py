"""One run, from top to bottom: load the data, build the model, place it, train, record."""

from __future__ import annotations

import contextlib
import logging
import time
from pathlib import Path
from typing import Any, Collection, ContextManager, Mapping, NamedTuple

from ipu_core import backend, processes
from ipu_core.assembly.components import build, build_data, import_trainer
from ipu_core.assembly.footprint import check_footprint
from ipu_core.assembly.network import settle_data, settle_pretrained
from ipu_core.config import Config, InputError, load_config
from ipu_core.config.schema import HF, TENSORFLOW
from ipu_core.config.steps import Steps
from ipu_core.interfaces import Callback, Data, FloatingPointTrap, Trainer
from ipu_core.models.hf import model_files
from ipu_core.processes import ProcessFailed
from ipu_core.processes.signals import Interrupted, signals
from ipu_core.runs import folder as files
from ipu_core.runs import outcome
from ipu_core.runs.checkpoints import Checkpoint, read_checkpoint
from ipu_core.runs.curves import draw_curves
from ipu_core.runs.progress import Progress, log_file, logging_to
from ipu_core.runs.saved import weights_at
from ipu_core.runs.storage import StorageError, storing
from ipu_core.runs.tensor_files import read_tensors

from .callbacks import early_stopping
from .callbacks.averaging import Averaging
from .callbacks.checkpoints import Checkpoints
from .callbacks.divergence import Diverged, Divergence, Saturation
from .callbacks.metrics import MetricsFile
from .callbacks.progress import ShowProgress
from .callbacks.signals import StopOnSignal
from .callbacks.timeline import MeasuredTimeline
from .callbacks.trackers import build_trackers, check_trackers
from .callbacks.user import build_callbacks
from .distributed import check_same_run, own_ending, stop_others
from .execution_report import poplar_reporting, write_report
from .loop import Loop
from .monitor import Monitor, no_usual_score
from .plan_text import describe_plan
from .summary import Summary, describe_setting
from .whole_files import contribute, whole_file

_SEE_PLAN = "`ipu-core plan`, with the same overrides, says more."

_log = logging.getLogger(__name__)


class Prepared(NamedTuple):
    config: Config
    resolved: Mapping[str, Any]  # As config.yaml holds it.
    steps: Steps
    trainer: Trainer
    callbacks: dict[str, Callback]  # The user's.
    plan: str
    setting: dict[str, Any]  # The part of the summary that training does not change.
    started: float
    has_test: bool
    files: Mapping[str, bytes]  # For the run folder, by relative path.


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
    """Build the data, model and trainer. Raises InputError before any file is written."""
    started = time.monotonic()
    check_trackers(config.logger)
    device = backend.select(config.device, tensorflow=config.trainer.target == TENSORFLOW, is_strict=config.ipu.strict)
    backend.arrange_processes(config.ipu.stage_processes)
    import_trainer(config)
    notes: list[str] = []
    weights = checkpoint.weights if checkpoint else None
    if checkpoint is None and config.weights_from:
        weights, source = weights_at(Path(config.weights_from))
        notes = [str(source)]
    if checkpoint is None and (not config.weights_from or config.model.target == HF):
        resolved, settled = settle_pretrained(config, resolved, overridden)
        notes += settled
        config = load_config(resolved, processes=None) if settled else config  # With notes, the values changed.
    if checkpoint is None and (own := settle_data(config, resolved, overridden)) is not resolved:
        config, resolved, data = load_config(own, processes=None), own, None
    data = build_data(config) if data is None else data
    check_same_run(config, data, checkpoint.progress["step"] if checkpoint else 0)
    steps = Steps(config, len(data.train))
    if config.early_stopping.patience and not config.monitor and not len(data.val):
        raise no_usual_score(["train_loss"])
    check_footprint(config, data, on_cpu=device.kind == "cpu", training=True)
    trainer = build(config.trainer, config, data, steps, *([] if weights is None else [read_tensors(weights)]))
    if checkpoint:
        trainer.load_state_dict(read_tensors(checkpoint.state), checkpoint.progress["runtime"])
    else:
        data.check()
    callbacks = build_callbacks(config)
    plan = describe_plan(config, str(device), data, steps, trainer, notes)
    setting = describe_setting(config, device, data, trainer)
    kept = {} if checkpoint else {**data.files(), **model_files(trainer.model)}
    return Prepared(config, resolved, steps, trainer, callbacks, plan, setting, started, data.test is not None, kept)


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
    """Train to the end, from a checkpoint's `progress` or from the start. `earlier` is the summary before a resume."""
    config, trainer = prepared.config, prepared.trainer
    if prepared.setting["verdict"] == "too_large":
        warnings = [*warnings, f"Warning: by our estimate, a real IPU would not hold this run. {_SEE_PLAN}"]
    with logging_to(log_file(folder.path / files.LOG)):
        _log.info("\n".join([prepared.plan, *notes]))
        for warning in warnings:
            _log.warning(warning)
        for warning in trainer.layout.warnings:
            backend.strict.warn_once(warning)
        summary = Summary(config, folder, prepared.setting, prepared.started, earlier or {})
        loop, display = _new_loop(prepared, summary, progress)
        ending: tuple[Any, ...] = ("finished",)
        test: Mapping[str, Any] = {}
        try:
            with poplar_reporting(folder, config.ipu.report and not prepared.setting["emulated"]), display:
                for name, content in prepared.files.items():
                    folder.write(name, content)
                summary.write(loop.results())
                with storing(folder.path / files.WEIGHTS):
                    (folder.path / files.WEIGHTS).unlink(missing_ok=True)  # An earlier end's would pass for this one's.
                loop.tell("on_start")
                if config.ipu.report:
                    with signals.stopping_at_once():
                        write_report(config, trainer.layout, folder)
                _fit(trainer, loop)
                folder.write(files.WEIGHTS, whole_file(trainer.weights()))
                folder.write(files.CURVES, draw_curves(folder.read_metrics()))
                test = _score_test(trainer, folder) if prepared.has_test else {}
        except (Interrupted, Exception) as error:
            ending = _ending(error, loop)
            if ending[0] == "diverged":
                with contextlib.suppress(StorageError):
                    folder.write(files.CURVES, draw_curves(folder.read_metrics()))
        final = summary.end({**loop.results(), **test}, *ending)
        for callback in loop.callbacks.values():
            try:
                callback.on_end(loop, final)
            except Exception as error:
                final = summary.end({**loop.results(), **test}, *own_ending(error))
        return final["exit_code"]


def follow(prepared: Prepared, progress: Mapping[str, Any] | None = None) -> int:
    """As `train`, in any process but the first, which alone writes files and decides the exit code."""
    (loop, display), code = _new_loop(prepared, None, progress), outcome.FINISHED
    try:
        with display:
            loop.tell("on_start")
            _fit(prepared.trainer, loop)
            contribute(prepared.trainer.weights)
            if prepared.has_test:
                _score_test(prepared.trainer, None)
    except (Interrupted, Exception) as error:
        code = _ending(error, loop)[2]
    loop.tell("on_end", {})
    return code


def _new_loop(
    prepared: Prepared, summary: Summary | None, progress: Mapping[str, Any] | None
) -> tuple[Loop, ContextManager[Any]]:
    """Returns the loop, and its progress display to close. Callbacks are told in this order."""
    config = prepared.config
    display = Progress(prepared.steps.total, config.logger.progress, progress["step"] if progress else 0)
    callbacks: dict[str, Callback] = {"saturation": Saturation(), "divergence": Divergence()}
    if config.ema.decay:  # Before any that may raise, after which this call's checkpoint is still written.
        callbacks["averaging"] = Averaging(config.ema.decay, prepared.trainer)
    callbacks[early_stopping.NAME] = early_stopping.EarlyStopping(config.early_stopping)
    if summary:
        callbacks["metrics"] = MetricsFile(summary.folder)
    if config.ipu.report and config.ipu.stage_processes > 1:
        callbacks["timeline"] = MeasuredTimeline(config, prepared.trainer, summary.folder if summary else None)
    callbacks.update(prepared.callbacks)
    if summary:
        callbacks.update(build_trackers(config.logger, prepared.resolved, summary))
    callbacks["checkpoints"] = Checkpoints(config.checkpoint, prepared.trainer, summary)
    callbacks.update(signals=StopOnSignal(), progress=ShowProgress(display))
    folder, monitor = summary.folder.path if summary else None, Monitor(config, prepared.setting.get("target_kind"))
    loop = Loop(prepared.steps, callbacks, progress, folder, monitor, config.evaluation.every_steps)
    return loop, contextlib.closing(display)


def _fit(trainer: Trainer, loop: Loop) -> None:
    try:
        # The run was stopped between a step and its evaluation.
        if loop.awaits_scores and not trainer.resumes_at_evaluation:
            loop.notify("on_evaluation_start")
            with signals.stopping_at_once():
                scores = trainer.evaluate()
            loop.end_evaluation(scores)
        if loop.awaits_scores or not loop.is_finished:
            trainer.fit(loop)
    except FloatingPointTrap as trap:
        raise Diverged(f"{trap} It happened after step {loop.step}, in the next call of the device.") from trap
    except Exception as error:
        loop.save_despite(error)
        raise
    finally:
        loop.flush_metrics()


def _score_test(trainer: Trainer, folder: files.RunFolder | None) -> dict[str, Any]:
    """With the best checkpoint's weights, which the trainer then keeps. Only the first process has the folder."""
    with signals.stopping_at_once():
        best = folder and folder.checkpoints.best()
        if folder and not best:
            raise InputError(f"The test split cannot be scored: {folder.path} has no scored checkpoint.")
        trainer.take_weights(read_tensors(read_checkpoint(best).weights) if best else None)
        return {name: value for name, value in trainer.evaluate("test").items() if name.startswith("test_")}


def _ending(error: BaseException, loop: Loop) -> tuple[str, BaseException, int]:
    status = "diverged" if isinstance(error, Diverged) else None
    return own_ending(error, status) if loop.has_stopped_all else stop_others(error, status)


def _stopped_early(
    config: Config, resolved: Mapping[str, Any], path: Path, overridden: Collection[str], stop: BaseException, code: int
) -> int:
    """Write enough for `resume` to start a run that was stopped before it began."""
    summary = {"status": "interrupted", "error": str(stop), "exit_code": code, "steps": 0}
    with contextlib.closing(files.RunFolder(path, resolved)) as folder:
        folder.write_summary({**summary, "overridden": sorted(overridden)})
    outcome.report(summary, path, config)
    return code
