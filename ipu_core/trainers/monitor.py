"""What every trainer reports to: metrics, timing, progress and divergence."""

from __future__ import annotations

import logging
import math
import time
from typing import Any, Mapping, Sequence

import numpy as np

from ipu_core.config import Config
from ipu_core.config.steps import Steps
from ipu_core.runs.folder import RunFolder
from ipu_core.runs.progress import Progress

from .interruption import raise_if_signalled
from .scores import score

_log = logging.getLogger(__name__)


class Diverged(Exception):
    pass


class Monitor:
    """A trainer calls `begin_epoch`, `data_arrived` and `record_metrics` for each call, then `record_scores`.

    For image classification, `record_call` and `end_epoch` can stand for the last two.
    """

    def __init__(self, config: Config, steps: Steps, val_labels: Any, folder: RunFolder) -> None:
        self.step = 0
        self._steps = steps
        self._global_batch = config.ipu.global_batch
        self._val_labels = val_labels
        self._folder = folder
        self._progress = Progress(steps.total, config.logger.progress)
        self._epoch = 0
        self._epoch_losses: list[float] = []
        self._unwritten: list[dict[str, Any]] = []
        self._scores: dict[str, Any] = dict.fromkeys(("val_loss", "val_accuracy", "val_samples"))
        self._rounding: dict[str, float] = {}
        self._runtime: dict[str, Any] = {}
        self._train_seconds = self._compile_seconds = self._wait_seconds = 0.0
        self._waited: float | None = None
        self._call_started = self._compile_started = self._wait_started = 0.0

    def begin_compile(self) -> None:
        self._compile_started = time.perf_counter()

    def end_compile(self) -> None:
        seconds = time.perf_counter() - self._compile_started
        self._compile_seconds += seconds
        self._call_started += seconds

    def begin_epoch(self, epoch: int) -> None:
        self._epoch, self._epoch_losses = epoch, []
        self._call_started = self._wait_started = time.perf_counter()

    def data_arrived(self) -> None:
        self._waited = time.perf_counter() - self._wait_started
        self._wait_seconds += self._waited

    def record_call(
        self, rate: float, losses: np.ndarray, accuracies: np.ndarray, numerics: Sequence[dict[str, float]]
    ) -> None:
        self.record_metrics(rate, {"loss": losses, "accuracy": accuracies}, numerics)

    def record_metrics(
        self, rate: float, metrics: Mapping[str, np.ndarray], numerics: Sequence[dict[str, float]]
    ) -> None:
        """Take the "loss" and other metrics of each micro batch of a call, and any float16 statistics of each step."""
        now = time.perf_counter()
        seconds, self._call_started = now - self._call_started, now
        self._train_seconds += seconds
        per_call = self._steps.per_call
        means = {
            f"train_{name}": values.reshape(per_call, -1).mean(axis=1, dtype=np.float64).tolist()
            for name, values in metrics.items()
        }
        timing = {"samples_per_second": per_call * self._global_batch / seconds, "step_seconds": seconds / per_call}
        if self._waited is not None:
            timing["data_wait_share"] = self._waited / seconds
        lines = []
        for index, (loss, rounding) in enumerate(zip(means["train_loss"], numerics or [{}] * per_call)):
            self.step += 1
            self._epoch_losses.append(loss)
            lines.append(
                {
                    "step": self.step,
                    "epoch": self._epoch,
                    **{name: values[index] for name, values in means.items()},
                    "lr": rate,
                    **timing,
                    **rounding,
                }
            )
            self._note_saturation(rounding)
            if not math.isfinite(loss):
                self._folder.append_metrics(lines)
                raise Diverged(f"The training loss is {loss} at step {self.step}.")
        self._progress.show(lines[-1])
        if self.step % self._steps.per_epoch == 0 or self.step == self._steps.total:
            self._unwritten = [lines.pop()]  # The validation scores join this step's line.
        self._folder.append_metrics(lines)
        raise_if_signalled()
        self._wait_started = time.perf_counter()

    def record_runtime(self, state: dict[str, Any]) -> None:
        self._runtime = state

    def end_epoch(self, logits: Sequence[np.ndarray]) -> None:
        """Take the model's outputs for the validation set, in order and with any padding at the end."""
        self.record_scores(score(np.concatenate(logits)[: len(self._val_labels)], self._val_labels))

    def record_scores(self, scores: Mapping[str, Any]) -> None:
        """Take an evaluation's `val_loss`, other `val_` metrics and `val_samples`."""
        self._scores.update(scores)
        loss, metrics = scores["val_loss"], {name: value for name, value in scores.items() if name != "val_samples"}
        self._unwritten[0].update(metrics)
        self._flush()
        if not math.isfinite(loss):
            raise Diverged(f"The validation loss is {loss} after step {self.step}.")
        _log.info(
            f"epoch {self._epoch + 1}/{self._steps.epochs}  step {self.step}  train_loss {self._train_loss():.4f}  "
            + "  ".join(f"{name} {value:.4f}" for name, value in metrics.items())
        )

    def results(self) -> dict[str, Any]:
        calls = -(-self.step // self._steps.per_call)
        samples = calls * self._steps.per_call * self._global_batch
        return {
            "steps": self.step,
            "train_loss": self._train_loss(),
            **self._scores,
            "samples_per_second": samples / self._train_seconds if samples else None,
            "train_seconds": self._train_seconds,
            "compile_seconds": self._compile_seconds,
            "data_wait_share": self._wait_seconds / self._train_seconds if samples and self._wait_seconds else None,
            **self._runtime,
            **self._rounding,
        }

    def close(self) -> None:
        self._progress.close()
        self._flush()

    def _note_saturation(self, rounding: dict[str, float]) -> None:
        """Overflow leaves the loss finite on an IPU, so nothing else would give it away."""
        if not rounding:
            return
        before = self._rounding.get("saturated_steps", 0)
        saturated = [name for name in ("activations", "gradients", "state") if rounding[f"{name}_saturated"]]
        self._rounding = {"loss_scale": rounding["loss_scale"], "saturated_steps": before + bool(saturated)}
        if saturated and not before:
            remedy = "precision.loss_scale" if "activations" not in saturated else "optimizer.lr"
            _log.warning(
                f"Warning: float16 {' and '.join(saturated)} saturated at step {self.step}. metrics.jsonl has each "
                f"step's share. If it goes on, lower {remedy}."
            )

    def _flush(self) -> None:
        lines, self._unwritten = self._unwritten, []
        self._folder.append_metrics(lines)

    def _train_loss(self) -> float | None:
        return sum(self._epoch_losses) / len(self._epoch_losses) if self._epoch_losses else None
