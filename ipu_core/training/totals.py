"""A run's counts, times and latest scores, and the lines of metrics that each call adds."""

from __future__ import annotations

import dataclasses
import math
from typing import Any, Mapping, NamedTuple, Sequence

import numpy as np
import torch

from ipu_core import processes
from ipu_core.config.steps import Steps
from ipu_core.interfaces import CallResult
from ipu_core.processes.signals import signals
from ipu_core.runs.scores import numbers_among

_SCORES = ("val_loss", "val_accuracy", "val_samples")


class Call(NamedTuple):
    """A `CallResult`, averaged over each step's micro batches and over all processes."""

    rate: float
    means: dict[str, list[float]]  # `train_NAME` for each metric, with a value for each step.
    rounding: Sequence[dict[str, float]]
    runtime: dict[str, Any]
    waited: float  # Seconds spent waiting for the batch.
    is_signalled: bool
    values: Mapping[str, float]  # The first process's.


def over_all_processes(result: CallResult, steps: int, waited: float) -> Call:
    """In one collective. The processes have equal shares of the samples, so the mean of their means is the mean."""
    group, rounding, is_signalled = processes.current(), result.rounding, bool(signals.received)
    means, logged = {}, numbers_among(result.values)
    for name, values in result.metrics.items():
        # For so few numbers, NumPy's `mean` costs several times its sum.
        sums = np.add.reduce(values.reshape(steps, -1), axis=1, dtype=np.float64).tolist()
        means[f"train_{name}"] = [total / (values.size // steps) for total in sums]
    if group.size > 1:
        own = [waited, is_signalled, bool(logged), *(value for column in means.values() for value in column)]
        own += [value for step in rounding for value in step.values()]
        waited, signalled, has_logged, *rest = group.gather(torch.tensor(own, dtype=torch.float64)).mean(0).tolist()
        remaining, is_signalled = iter(rest), signalled > 0
        means = {name: [next(remaining) for _ in column] for name, column in means.items()}
        rounding = [{name: next(remaining) for name in step} for step in rounding]
        logged = group.gather_json(logged)[0] if has_logged else {}
    runtime = {**result.runtime, **processes.counts()}
    return Call(result.rate, means, rounding, runtime, waited, is_signalled, logged)


@dataclasses.dataclass
class Totals:
    """A checkpoint holds these under their names, so a new field needs a default for older ones."""

    step: int = 0
    scored_step: int = 0
    scores: dict[str, Any] = dataclasses.field(default_factory=lambda: dict.fromkeys(_SCORES))
    monitored: dict[str, Any] | None = None  # The `score`, `mode` and `value` that rank the last evaluation.
    line_keys: list[str] = dataclasses.field(default_factory=list)  # Those of a step's own, which no score may take.
    recent_steps: int = 0  # Since the last evaluation.
    recent_loss_sum: float = 0.0
    epoch_steps: int = 0
    epoch_loss_sum: float = 0.0
    train_seconds: float = 0.0
    compile_seconds: float = 0.0
    wait_seconds: float = 0.0
    rounding: dict[str, float] = dataclasses.field(default_factory=dict)
    runtime: dict[str, Any] = dataclasses.field(default_factory=dict)

    @classmethod
    def restored(cls, progress: Mapping[str, Any]) -> Totals:
        return cls(**{each.name: progress[each.name] for each in dataclasses.fields(cls) if each.name in progress})

    @property
    def train_loss(self) -> float | None:
        """The mean over this epoch's steps so far."""
        return self.epoch_loss_sum / self.epoch_steps if self.epoch_steps else None

    @property
    def recent_loss(self) -> float:
        """The mean over the steps since the last evaluation."""
        return self.recent_loss_sum / self.recent_steps if self.recent_steps else math.nan

    def add_call(self, call: Call, seconds: float, steps: Steps) -> list[dict[str, Any]]:
        """Returns a line for each step. Steps after one whose loss is not finite mean nothing, and are left out."""
        self.train_seconds += seconds
        self.wait_seconds += call.waited
        self.runtime = call.runtime
        timing = {
            "samples_per_second": steps.samples_per_call / seconds,
            "step_seconds": seconds / steps.per_call,
            "data_wait_share": call.waited / seconds,
        }
        if self.step % steps.per_epoch == 0:
            self.epoch_steps, self.epoch_loss_sum = 0, 0.0
        lines = []
        for index, loss in enumerate(call.means["train_loss"]):
            place = {"step": self.step + 1, "epoch": self.step // steps.per_epoch}
            means = {name: values[index] for name, values in call.means.items()}
            lines.append(
                {**place, **means, "lr": call.rate, **timing, **(call.rounding[index] if call.rounding else {})}
            )
            self.step += 1
            self.epoch_steps += 1
            self.epoch_loss_sum += loss
            self.recent_steps += 1
            self.recent_loss_sum += loss
            if not math.isfinite(loss):
                break
        self.line_keys = list(lines[-1])
        lines[-1].update(numbers_among(call.values, self.line_keys))
        return lines

    def add_scores(self, scores: Mapping[str, float], samples: int, monitored: dict[str, Any] | None) -> None:
        """None of an earlier evaluation's stay, since they would pass for this one's."""
        self.scores = {**dict.fromkeys(_SCORES), **scores, "val_samples": samples}
        self.scored_step, self.monitored = self.step, monitored
        self.recent_steps, self.recent_loss_sum = 0, 0.0

    def results(self, steps: Steps) -> dict[str, Any]:
        samples = -(-self.step // steps.per_call) * steps.samples_per_call
        others = [name for name in self.scores if not name.startswith("val_")]
        return {
            "steps": self.step,
            "train_loss": self.train_loss,
            **self.scores,
            **({"other_scores": others} if others else {}),
            **({"monitor": {key: self.monitored[key] for key in ("score", "mode")}} if self.monitored else {}),
            "samples_per_second": samples / self.train_seconds if samples else None,
            "train_seconds": self.train_seconds,
            "compile_seconds": self.compile_seconds,
            "data_wait_share": self.wait_seconds / self.train_seconds if samples and self.wait_seconds else None,
            **self.runtime,
            **self.rounding,
        }
