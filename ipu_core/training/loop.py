"""What every trainer reports to: metrics, timing, divergence, and when to save or stop."""

from __future__ import annotations

import contextlib
import dataclasses
import logging
import math
import time
from typing import Any, Iterator, Mapping, Sequence

import numpy as np
import torch

from ipu_core import processes
from ipu_core.config import Config
from ipu_core.config.steps import Steps
from ipu_core.processes.signals import signals
from ipu_core.runs.progress import Progress
from ipu_core.runs.storage import StorageError

from .call import Call, step_means
from .summary import Record, Unrecorded

_SCORES = ("val_loss", "val_accuracy", "val_samples")

_log = logging.getLogger(__name__)


class Diverged(Exception):
    pass


@dataclasses.dataclass
class _Totals:
    """All that a monitor needs to go on. A checkpoint holds it under these names."""

    step: int = 0
    scored_step: int = 0
    scores: dict[str, Any] = dataclasses.field(default_factory=lambda: dict.fromkeys(_SCORES))
    epoch_steps: int = 0
    epoch_loss_sum: float = 0.0
    train_seconds: float = 0.0
    compile_seconds: float = 0.0
    wait_seconds: float = 0.0
    rounding: dict[str, float] = dataclasses.field(default_factory=dict)
    runtime: dict[str, Any] = dataclasses.field(default_factory=dict)


class Monitor:
    """For each of `epochs_left`, a trainer calls `begin_epoch`; `data_arrived` and `record_metrics` for each call;
    `stop_if_signalled` before each batch of the evaluation; and `record_scores`.

    Every process has a monitor. They see the same metrics and signals, and so save and stop at the same step.
    """

    def __init__(
        self,
        config: Config,
        steps: Steps,
        record: Record | Unrecorded,
        trainer: Any,
        progress: Mapping[str, Any] | None = None,
    ) -> None:
        self.has_stopped_all = False  # Whether every process's monitor has raised the same error.
        self._group = processes.current()
        self._steps = steps
        self._global_batch = config.ipu.global_batch
        self._every_steps = config.checkpoint.every_steps
        self._record = record
        self._trainer = trainer
        names = [field.name for field in dataclasses.fields(_Totals)]
        self._totals = _Totals(**{name: progress[name] for name in names} if progress else {})
        self._saved_at = (self.step, self._totals.scored_step)
        self._progress = Progress(steps.total, config.logger.progress, self.step)
        self._unwritten: list[dict[str, Any]] = []
        self._reopened: list[dict[str, Any]] = []
        self._is_between_calls = True
        self._waited: float | None = None
        self._call_started = self._compile_started = self._wait_started = 0.0

    @property
    def step(self) -> int:
        return self._totals.step

    @property
    def awaits_scores(self) -> bool:
        ends_epoch = self.step % self._steps.per_epoch == 0 or self.step == self._steps.total
        return ends_epoch and self._totals.scored_step != self.step

    @property
    def epochs_left(self) -> range:
        return range(self.step // self._steps.per_epoch, self._steps.epochs)

    @property
    def calls_done_in_epoch(self) -> int:
        return self.step % self._steps.per_epoch // self._steps.per_call

    def begin(self) -> None:
        self._reopened = self._record.begin(self.results(), self.awaits_scores)

    @contextlib.contextmanager
    def compiling(self) -> Iterator[None]:
        self.begin_compile()
        yield
        self.end_compile()

    def begin_compile(self) -> None:
        self._compile_started = time.perf_counter()
        if not self._has_unsaved_work():
            signals.stops_at_once = True
            signals.raise_if_received()

    def end_compile(self) -> None:
        self._group.barrier()  # Or waiting for a slower compile would count as training.
        signals.stops_at_once = False
        seconds = time.perf_counter() - self._compile_started
        self._totals.compile_seconds += seconds
        self._call_started += seconds

    def begin_epoch(self) -> None:
        if not self.calls_done_in_epoch:
            self._totals.epoch_steps, self._totals.epoch_loss_sum = 0, 0.0
        self._call_started = self._wait_started = time.perf_counter()

    def data_arrived(self) -> None:
        self._is_between_calls = False
        self._waited = time.perf_counter() - self._wait_started

    def record_metrics(
        self, rate: float, metrics: Mapping[str, np.ndarray], numerics: Sequence[dict[str, float]]
    ) -> None:
        """Take the "loss" and other metrics of each micro batch of a call, and any float16 statistics of each step."""
        per_call = self._steps.per_call
        own = Call(step_means(metrics, per_call), numerics, self._waited or 0.0, bool(signals.received))
        call = own.over_all_processes(self._group)
        seconds = time.perf_counter() - self._call_started
        self._totals.train_seconds += seconds
        self._totals.wait_seconds += call.waited
        timing = {"samples_per_second": per_call * self._global_batch / seconds, "step_seconds": seconds / per_call}
        if self._waited is not None:
            timing["data_wait_share"] = call.waited / seconds
        lines = []
        for index, (loss, rounding) in enumerate(zip(call.means["train_loss"], call.numerics or [{}] * per_call)):
            self._totals.step += 1
            self._totals.epoch_steps += 1
            self._totals.epoch_loss_sum += loss
            lines.append(
                {
                    "step": self.step,
                    "epoch": self._epoch(),
                    **{name: values[index] for name, values in call.means.items()},
                    "lr": rate,
                    **timing,
                    **rounding,
                }
            )
            self._note_saturation(rounding)
            if not math.isfinite(loss):
                self._record.metrics(lines)
                self.has_stopped_all = True
                raise Diverged(f"The training loss is {loss} at step {self.step}.")
        self._progress.show(lines[-1])
        if self.awaits_scores:
            self._unwritten = [lines.pop()]  # The validation scores join this step's line.
        self._record.metrics(lines)
        self._is_between_calls = True
        if not self.awaits_scores:
            if self._every_steps and self.step % self._every_steps < per_call:
                self._save()
            if call.is_signalled or (self._group.size == 1 and signals.received):
                self.stop_if_signalled()
        self._call_started = self._wait_started = time.perf_counter()

    def record_runtime(self, state: dict[str, Any]) -> None:
        self._totals.runtime = {**state, "processes": self._group.size}

    def record_scores(self, scores: Mapping[str, Any]) -> None:
        """Take an evaluation's `val_loss`, other `val_` metrics and `val_samples`."""
        metrics = {name: value for name, value in scores.items() if name.startswith("val_") and name != "val_samples"}
        self._totals.scores.update(metrics, val_samples=scores["val_samples"])
        self._totals.scored_step = self.step
        for line in self._unwritten:
            line.update(metrics)
        self._flush()
        if self._reopened:
            self._record.rescore({**self._reopened.pop(), **metrics})
        if not math.isfinite(scores["val_loss"]):
            self.has_stopped_all = True
            raise Diverged(f"The validation loss is {scores['val_loss']} after step {self.step}.")
        self._save()
        _log.info(
            f"epoch {self._epoch() + 1}/{self._steps.epochs}  step {self.step}  train_loss {self._train_loss():.4f}  "
            + "  ".join(f"{name} {value:.4f}" for name, value in metrics.items())
        )
        if self.step < self._steps.total:
            self.stop_if_signalled()

    def stop_if_signalled(self) -> None:
        number = int(self._group.gather(torch.tensor(signals.received or 0)).max())
        if number:
            signals.adopt(number)
            self._save()
            self.has_stopped_all = True
            signals.raise_if_received()

    def save_despite(self, error: BaseException) -> None:
        """An error in loading or scoring leaves the model whole. So does the death of a signalled loader."""
        if self._group.size > 1:  # A checkpoint takes all the processes, and the others have moved on.
            return
        if self._is_between_calls and isinstance(error, Exception) and not isinstance(error, (Diverged, StorageError)):
            self._save()

    def results(self) -> dict[str, Any]:
        totals = self._totals
        samples = -(-self.step // self._steps.per_call) * self._steps.per_call * self._global_batch
        return {
            "steps": self.step,
            "train_loss": self._train_loss(),
            **totals.scores,
            "samples_per_second": samples / totals.train_seconds if samples else None,
            "train_seconds": totals.train_seconds,
            "compile_seconds": totals.compile_seconds,
            "data_wait_share": totals.wait_seconds / totals.train_seconds if samples and totals.wait_seconds else None,
            **totals.runtime,
            **totals.rounding,
        }

    def close(self) -> None:
        signals.stops_at_once = False
        self._progress.close()
        self._flush()

    def _note_saturation(self, rounding: dict[str, float]) -> None:
        """Overflow leaves the loss finite on an IPU, so nothing else would give it away."""
        if not rounding:
            return
        before = self._totals.rounding.get("saturated_steps", 0)
        saturated = [name for name in ("activations", "gradients", "state") if rounding[f"{name}_saturated"]]
        self._totals.rounding = {"loss_scale": rounding["loss_scale"], "saturated_steps": before + bool(saturated)}
        if saturated and not before:
            remedy = "precision.loss_scale" if "activations" not in saturated else "optimizer.lr"
            _log.warning(
                f"Warning: float16 {' and '.join(saturated)} saturated at step {self.step}. metrics.jsonl has each "
                f"step's share. If it goes on, lower {remedy}."
            )

    def _has_unsaved_work(self) -> bool:
        return self._saved_at != (self.step, self._totals.scored_step)

    def _save(self) -> None:
        if self._has_unsaved_work():
            self._flush()
            progress = {**dataclasses.asdict(self._totals), "unscored": self.awaits_scores}
            self._record.checkpoint(self._trainer, progress, self.results())
            self._group.barrier()
            self._saved_at = (self.step, self._totals.scored_step)

    def _flush(self) -> None:
        lines, self._unwritten = self._unwritten, []
        self._record.metrics(lines)

    def _epoch(self) -> int:
        return (self.step - 1) // self._steps.per_epoch

    def _train_loss(self) -> float | None:
        return self._totals.epoch_loss_sum / self._totals.epoch_steps if self._totals.epoch_steps else None
