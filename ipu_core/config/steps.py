"""How long a run is, and its learning rate along the way."""

from __future__ import annotations

import math

from ipu_core.pipeline import least_accumulation

from .errors import InputError
from .schema import Config

ENDLESS = 2**62  # The length of a training stream.


class Steps:
    """A step is one weight update. A call runs `device_iterations` of them, and an epoch whole calls.

    A stream is one epoch that never ends, so that no step depends on where the run stops.
    """

    def __init__(self, config: Config, train_samples: int) -> None:
        ipu, schedule = config.ipu, config.schedule
        self._schedule = schedule
        self.is_stream = train_samples == ENDLESS
        if self.is_stream and not config.max_steps:
            raise InputError(
                "The training data is a stream, which has no epochs. Say how long to train with max_steps."
            )
        self.per_call = ipu.device_iterations
        self.samples_per_call = ipu.combined_batch
        self.calls_per_epoch = train_samples // ipu.combined_batch
        self.left_out = 0 if self.is_stream else train_samples % ipu.combined_batch
        if self.calls_per_epoch == 0:
            raise InputError(_no_steps(config, train_samples))
        self.per_epoch = self.calls_per_epoch * self.per_call
        self.in_all_epochs = self.per_epoch * config.epochs
        self.in_schedule = schedule.total_steps or (self.is_stream and config.max_steps) or self.in_all_epochs
        if schedule.warmup_steps > self.in_schedule and self.is_stream:
            raise InputError(
                f"schedule.warmup_steps={schedule.warmup_steps} is more than max_steps={config.max_steps}, which the "
                "schedule spans with a stream. Use fewer, or set schedule.total_steps."
            )
        if schedule.warmup_steps > self.in_schedule:
            raise InputError(
                f"schedule.warmup_steps={schedule.warmup_steps} is more than the run's {self.per_epoch} steps x "
                f"{config.epochs} epochs = {self.in_schedule}. Use {self.in_schedule} or fewer, or more epochs."
            )
        self.warmup = schedule.warmup_steps or round((schedule.warmup_share or 0) * self.in_schedule)
        limits = {"epochs": self.in_all_epochs, "schedule.total_steps": schedule.total_steps or self.in_all_epochs}
        if config.max_steps:
            limits["max_steps"] = config.max_steps
        self.limited_by = min(limits, key=limits.__getitem__)
        self.limit = limits[self.limited_by]
        self.calls = -(-self.limit // self.per_call)
        self.total = self.calls * self.per_call
        self.epochs = -(-self.calls // self.calls_per_epoch)

    def calls_in(self, epoch: int) -> int:
        return min(self.calls_per_epoch, self.calls - epoch * self.calls_per_epoch)

    def rate_factor(self, steps_done: int) -> float:
        """What to multiply the learning rate by, for the call that follows so many steps."""
        warmup = self.warmup
        if steps_done < warmup:
            return steps_done / warmup
        progress = (steps_done - warmup) / max(1, self.in_schedule - warmup)
        decays = {"cosine": (1 + math.cos(math.pi * progress)) / 2, "linear": 1 - progress}
        return decays.get(self._schedule.decay, 1.0)


def _no_steps(config: Config, samples: int) -> str:
    ipu = config.ipu
    factors = {
        f"ipu.{name}": getattr(ipu, name)
        for name in ("micro_batch", "gradient_accumulation", "replicas", "device_iterations")
    }
    least = {"ipu.gradient_accumulation": least_accumulation(ipu.stages)}
    fitting = {name: samples // (ipu.combined_batch // value) for name, value in reversed(list(factors.items()))}
    fixes = [f"{name}={value}" for name, value in fitting.items() if value >= least.get(name, 1)]
    return (
        f"The run would have zero steps: one call takes {' x '.join(f'{k}={v}' for k, v in factors.items())} = "
        f"{ipu.combined_batch:,} samples, but the training set has {samples:,}. "
        f"Use {fixes[0] if fixes else 'a smaller ipu option'}, or more data."
    )
